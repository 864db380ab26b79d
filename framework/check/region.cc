#include "lockstep/check/region.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "absl/hash/hash.h"

namespace lockstep::internal {
namespace {

constexpr int64_t kPiece = int64_t{16} << 10;
constexpr auto kNothing = [](int64_t /*offset*/, int64_t /*size*/) {};

class Filler {
 public:
  Filler(int64_t element_size, int64_t run)
      : period_(kPeriod * element_size),
        pattern_(period_ + std::min(run, kPiece), kByte) {
    for (int64_t i = 0; i * element_size < std::ssize(pattern_); ++i)
      pattern_[i * element_size] = static_cast<char>(kByte + i % kPeriod);
  }

  // At most a run, and at most a piece.
  void WriteNext(char* to, int64_t size) {
    std::memcpy(to, &pattern_[next_], size);
    next_ = (next_ + size) % period_;
  }

 private:
  static constexpr char kByte = '\xc0';
  static constexpr int64_t kPeriod = 61;  // In elements.

  const int64_t period_;
  std::string pattern_;
  int64_t next_ = 0;
};

}  // namespace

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

template <typename Before, typename After>
uint64_t Region::SumPieces(Before before, After after) const {
  uint64_t sum = 0;
  ForEachRun([&](int64_t run) {
    for (int64_t offset = run; offset < run + run_; offset += kPiece) {
      const int64_t size = std::min(kPiece, run + run_ - offset);
      before(offset, size);
      sum = absl::HashOf(sum, std::string_view(begin_ + offset, size));
      after(offset, size);
    }
  });
  return sum;
}

uint64_t Region::Checksum() const { return SumPieces(kNothing, kNothing); }

uint64_t Region::CopyTo(char* copy, Leave leave) const {
  const auto save = [&](int64_t offset, int64_t size) {
    std::memcpy(copy + offset, begin_ + offset, size);
  };
  if (leave == Leave::kAsItIs) return SumPieces(save, kNothing);
  Filler filler(element_size_, run_);
  const auto fill = [&](int64_t offset, int64_t size) {
    filler.WriteNext(begin_ + offset, size);
  };
  // Then one piece's filler would land in another.
  if (MayOverlapItself()) {
    SumPieces(save, kNothing);
    SumPieces(fill, kNothing);
    return Checksum();
  }
  return SumPieces(
      [&](int64_t offset, int64_t size) {
        save(offset, size);
        fill(offset, size);
      },
      kNothing);
}

uint64_t Region::CopyFrom(const char* copy) const {
  const auto restore = [&](int64_t offset, int64_t size) {
    std::memcpy(begin_ + offset, copy + offset, size);
  };
  if (!MayOverlapItself()) return SumPieces(kNothing, restore);
  const uint64_t sum = Checksum();
  SumPieces(kNothing, restore);
  return sum;
}

}  // namespace lockstep::internal
