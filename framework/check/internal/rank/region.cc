#include "lockstep/check/internal/rank/region.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "absl/hash/hash.h"

namespace lockstep::internal::inline check {
namespace {

constexpr int64_t kPiece = int64_t{16} << 10;
constexpr auto kNothing = [](int64_t /*offset*/, int64_t /*size*/) {};

}  // namespace

Region::Region(void* data, int64_t element_size,
               absl::Span<const int64_t> sizes,
               absl::Span<const int64_t> strides)
    : begin_(static_cast<char*>(data)),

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

int64_t Region::period() const {
  int64_t period = 0;
  for (const Dimension& dimension : outer_)
    period = std::gcd(period, dimension.stride);
  return period;
}

bool Region::MayOverlapItself() const {
  int64_t span = run_;
  for (const Dimension& dimension : outer_) {
    if (dimension.stride < span) return true;
    span += (dimension.size - 1) * dimension.stride;
  }
  return false;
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
  if (outer_.empty() && other.outer_.empty()) return true;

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

template <typename After>
uint64_t Region::SumPieces(After after) const {
  uint64_t sum = 0;
  ForEachRun([&](int64_t run) {
    for (int64_t offset = run; offset < run + run_; offset += kPiece) {
      const int64_t size = std::min(kPiece, run + run_ - offset);
      sum = absl::HashOf(sum, std::string_view(begin_ + offset, size));
      after(offset, size);
    }
  });
  return sum;
}

uint64_t Region::Checksum() const { return SumPieces(kNothing); }

void Region::MarkIn(const Region& window, char* image) const {
  const int64_t start = reinterpret_cast<intptr_t>(begin_) -
                        reinterpret_cast<intptr_t>(window.begin_);
  ForEachRun([&](int64_t offset) {
    const auto clamped = [&](int64_t place) {
      return image + std::clamp<int64_t>(place, 0, window.extent_);
    };
    std::fill(clamped(start + offset), clamped(start + offset + run_), 1);
  });
}

uint64_t Region::CopyTo(char* copy) const {
  return SumPieces([&](int64_t offset, int64_t size) {
    std::memcpy(copy + offset, begin_ + offset, size);
  });
}

uint64_t Region::CopyFrom(const char* copy) const {
  const auto restore = [&](int64_t offset, int64_t size) {
    std::memcpy(begin_ + offset, copy + offset, size);
  };
  if (!MayOverlapItself()) return SumPieces(restore);
  const uint64_t sum = Checksum();
  SumPieces(restore);
  return sum;
}

}  // namespace lockstep::internal::inline check
