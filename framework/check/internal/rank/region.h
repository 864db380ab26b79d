// The memory of a tensor's elements, without the gaps between them.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace lockstep::internal::inline check {

class Region {
 public:
  // Strides are in elements, and must not be negative.
  Region(void* data, int64_t element_size, absl::Span<const int64_t> sizes,
         absl::Span<const int64_t> strides);

  char* begin() const { return begin_; }
  // The distance from the first byte to past the last, including gaps. It is 0
  // if there are no elements.
  int64_t extent() const { return extent_; }

  // The region consists of contiguous runs of run() bytes, which begin at
  // multiples of period() from begin(). The period is 0 if there is only one
  // run.
  int64_t run() const { return run_; }
  int64_t period() const;

  // Whether the two regions share a byte.
  bool Overlaps(const Region& other) const;

  // Checksums can be compared only within one process.
  uint64_t Checksum() const;

  // `image` has one byte for each byte in the extent of `window`. This sets to
  // 1 those that belong to this region.
  void MarkIn(const Region& window, char* image) const;

  // Copies the elements to or from other memory with the same layout, which
  // begins at `copy`. Both return the Checksum() that the region had before.
  uint64_t CopyTo(char* copy) const;
  uint64_t CopyFrom(const char* copy) const;

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;  // In bytes.
  };

  bool MayOverlapItself() const;
  // Calls visit(offset) for each run of `run_` bytes.
  template <typename Visit>
  void ForEachRun(Visit visit) const;
  // Computes the checksum in pieces that fit in the cache, and calls
  // after(offset, size) for each piece while it is still there.
  template <typename After>
  uint64_t SumPieces(After after) const;

  char* begin_;
  int64_t extent_ = 0;
  int64_t run_;
  absl::InlinedVector<Dimension, 2> outer_;  // The smallest stride first.
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_
