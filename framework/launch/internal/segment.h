// Anonymous shared memory, in a memfd. The kernel frees a segment with its last
// descriptor and mapping, however their processes end.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_H_
#define LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_H_

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline launch {

enum class Sharing {
  kShared,   // All processes see each other's writes.
  kPrivate,  // A write goes to a copy of its page.
};

// Lays out bytes, then copies them to a new segment.
class SegmentBuilder {
 public:
  // Returns the offset that `bytes` will have, aligned for any tensor. They are
  // not copied yet, so they must stay valid until Build().
  size_t Add(std::string_view bytes);

  size_t size() const { return size_; }

  // Every page is filled here and the size is sealed, so no later access can
  // be a bus error. A lack of memory is a ResourceExhausted error.
  absl::StatusOr<Fd> Build(Sharing sharing) const;

 private:
  struct Piece {
    size_t offset;
    std::string_view bytes;
  };

  std::vector<Piece> pieces_;
  size_t size_ = 0;
};

// Owns a mapping of a whole segment into this process.
class Mapping {
 public:
  // Keeps the descriptor only if the mapping is shared.
  static absl::StatusOr<std::shared_ptr<Mapping>> Of(Fd segment,
                                                     Sharing sharing);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  char* data() const { return data_; }
  size_t size() const { return size_; }
  const Fd& shared_segment() const { return shared_segment_; }

 private:
  Mapping(char* data, size_t size, Fd shared_segment);

  char* const data_;
  const size_t size_;
  const Fd shared_segment_;
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_H_
