#include "lockstep/check/region.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "absl/crc/crc32c.h"

namespace lockstep::internal {

Region::Region(void* data, int64_t element_size,
               absl::Span<const int64_t> sizes,
               absl::Span<const int64_t> strides)
    : begin_(static_cast<char*>(data)),
      element_size_(element_size),
      run_(element_size) {
  if (std::ranges::count(sizes, 0) > 0) return;
  extent_ = element_size;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1 || strides[i] == 0) continue;
    outer_.push_back({sizes[i], strides[i] * element_size});
    extent_ += (sizes[i] - 1) * outer_.back().stride;
  }
  std::ranges::sort(outer_, {}, &Dimension::stride);
  while (!outer_.empty() && outer_.front().stride == run_) {
    run_ *= outer_.front().size;
    outer_.erase(outer_.begin());
  }
}

template <typename Visit>
void Region::ForEachRun(Visit visit) const {
  if (extent_ == 0) return;
  absl::InlinedVector<int64_t, 2> index(outer_.size());
  int64_t offset = 0;
  while (true) {
    visit(offset);
    size_t i = 0;
    for (; i < outer_.size() && ++index[i] == outer_[i].size; ++i) {
      offset -= (outer_[i].size - 1) * outer_[i].stride;
      index[i] = 0;
    }
    if (i == outer_.size()) return;
    offset += outer_[i].stride;
  }
}

bool Region::Overlaps(const Region& other) const {
  const auto start = reinterpret_cast<intptr_t>(other.begin_) -
                     reinterpret_cast<intptr_t>(begin_);
  if (extent_ == 0 || other.extent_ == 0 || start >= extent_ ||
      start + other.extent_ <= 0) {
    return false;
  }
  std::vector<int64_t> own;
  ForEachRun([&](int64_t offset) { own.push_back(offset); });
  std::ranges::sort(own);
  bool found = false;
  other.ForEachRun([&](int64_t offset) {
    const auto next = std::ranges::upper_bound(own, start + offset - run_);
    found = found || (next != own.end() && *next < start + offset + other.run_);
  });
  return found;
}

uint32_t Region::Checksum() const {
  absl::crc32c_t sum{0};
  ForEachRun([&](int64_t offset) {
    sum = absl::ExtendCrc32c(sum, {begin_ + offset, static_cast<size_t>(run_)});
  });
  return static_cast<uint32_t>(sum);
}

void Region::Fill() const {
  constexpr char kFiller = '\xc0';
  constexpr int64_t kPeriod = 61;
  std::string pattern(kPeriod * element_size_, kFiller);
  for (int64_t i = 0; i < kPeriod; ++i) {
    pattern[i * element_size_] = static_cast<char>(kFiller + i);
  }
  int64_t next = 0;
  ForEachRun([&](int64_t offset) {
    for (int64_t done = 0; done < run_;) {
      const int64_t size = std::min(run_ - done, std::ssize(pattern) - next);
      std::memcpy(begin_ + offset + done, &pattern[next], size);
      done += size;
      next = next + size == std::ssize(pattern) ? 0 : next + size;
    }
  });
}

void Region::CopyTo(char* copy) const {
  ForEachRun([&](int64_t offset) {
    std::memcpy(copy + offset, begin_ + offset, run_);
  });
}

void Region::CopyFrom(const char* copy) const {
  ForEachRun([&](int64_t offset) {
    std::memcpy(begin_ + offset, copy + offset, run_);
  });
}

}  // namespace lockstep::internal
