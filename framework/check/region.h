// The memory of a tensor's elements, without the gaps between them.

#ifndef LOCKSTEP_CHECK_REGION_H_
#define LOCKSTEP_CHECK_REGION_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace lockstep::internal {

class Region {
 public:
  // Strides count elements, and none is negative.
  Region(void* data, int64_t element_size, absl::Span<const int64_t> sizes,
         absl::Span<const int64_t> strides);

  char* begin() const { return begin_; }
  // From the first byte to the last, gaps included. 0 without elements.
  int64_t extent() const { return extent_; }

  // Whether a byte is in both.
  bool Overlaps(const Region& other) const;

  // Of use only within one process.
  uint64_t Checksum() const;

  enum class Leave {
    kAsItIs,
    // Bytes of 0xC0, but for the lowest of each element, which goes by
    // position. That is about -6.0235 as a float32, and of everyday size in
    // every dtype, so arithmetic changes it, as it would not change a NaN.
    kFiller,
  };

  // `copy` is the beginning of other memory with the same layout. These return
  // the Checksum() of what is left here, and of what is replaced.
  uint64_t CopyTo(char* copy, Leave leave) const;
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
  // Cuts the runs into pieces that stay in the cache while `before` and `after`
  // work on them. Returns the checksum of how they are in between.
  template <typename Before, typename After>
  uint64_t SumPieces(Before before, After after) const;

  char* begin_;
  int64_t element_size_;
  int64_t extent_ = 0;
  int64_t run_;
  absl::InlinedVector<Dimension, 2> outer_;  // The smallest stride first.
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_REGION_H_
