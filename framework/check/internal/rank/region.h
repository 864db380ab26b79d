// The memory of a tensor's elements, without the gaps between them.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace lockstep::internal::inline check {

class Region {
 public:
  // Strides count elements, and none is negative.
  Region(void* data, int64_t element_size, absl::Span<const int64_t> sizes,
         absl::Span<const int64_t> strides);

  char* begin() const { return begin_; }
  // From the first byte to the last, gaps included. 0 without elements.
  int64_t extent() const { return extent_; }

  // Its bytes lie in runs of run() bytes, which begin at multiples of period()
  // from begin(). The period is 0 if there is only one run.
  int64_t run() const { return run_; }
  int64_t period() const;

  // Whether a byte is in both.
  bool Overlaps(const Region& other) const;

  // Of use only within one process.
  uint64_t Checksum() const;

  // Sets to 1 the bytes of `image` that stand for this region's. `image` stands
  // for the extent of `window`.
  void MarkIn(const Region& window, char* image) const;

  // `copy` is the beginning of other memory with the same layout. Both return
  // the Checksum() that the region had before.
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
  // Cuts the runs into pieces that stay in the cache. Adds each to the checksum
  // that it returns, and then calls after(offset, size).
  template <typename After>
  uint64_t SumPieces(After after) const;

  char* begin_;
  int64_t element_size_;
  int64_t extent_ = 0;
  int64_t run_;
  absl::InlinedVector<Dimension, 2> outer_;  // The smallest stride first.
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_REGION_H_
