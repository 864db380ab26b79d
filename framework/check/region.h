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

  uint32_t Checksum() const;
  // Gives the elements bytes of 0xC0, but for the lowest, which goes by
  // position. That is about -6.0235 as a float32, and of everyday size in every
  // dtype, so arithmetic changes it, as it would not change a NaN.
  void Fill() const;

  // `copy` is the beginning of other memory with the same layout.
  void CopyTo(char* copy) const;
  void CopyFrom(const char* copy) const;

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;  // In bytes.
  };

  // Calls visit(offset) for each run of `run_` bytes.
  template <typename Visit>
  void ForEachRun(Visit visit) const;

  char* begin_;
  int64_t element_size_;
  int64_t extent_ = 0;
  int64_t run_;
  absl::InlinedVector<Dimension, 2> outer_;  // The smallest stride first.
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_REGION_H_
