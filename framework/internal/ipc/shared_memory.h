// Memory that processes share by passing a file descriptor. It has no name and
// is not on a disk, and only the pages in use take space.

#ifndef LOCKSTEP_INTERNAL_IPC_SHARED_MEMORY_H_
#define LOCKSTEP_INTERNAL_IPC_SHARED_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

class SharedMemory {
 public:
  // Creates a zeroed memfd of `bytes`, or of the limit on file size if that is
  // smaller. Its size is sealed. `label` appears in /proc.
  static absl::StatusOr<Fd> Create(const char* label, size_t bytes);

  // Fails if `file` has fewer than `least_bytes`.
  static absl::StatusOr<SharedMemory> Map(const Fd& file, size_t least_bytes);

  char* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().bytes; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(char* data) const;
  };

  SharedMemory(char* data, size_t bytes) : data_(data, Unmap{bytes}) {}

  std::unique_ptr<char, Unmap> data_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_SHARED_MEMORY_H_
