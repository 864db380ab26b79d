// An index that finds the regions of memory which overlap a given one, without
// examining all of them.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_BUFFER_INDEX_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_BUFFER_INDEX_H_

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>
#include <map>
#include <tuple>
#include <utility>

#include "lockstep/check/internal/rank/region.h"

namespace lockstep::internal::inline check {

// A region that overlaps another begins at most its own extent before it.
// Regions are therefore kept in classes whose extents differ by less than a
// factor of two, so that one large region does not widen the search among many
// small ones. The columns of a matrix all have about the same extent, so within
// a class the regions are ordered by their offset into their common period too.
template <typename Value>
class BufferIndex {
 public:
  // `region` must stay where it is until it is removed.
  void Add(const Region& region, Value value) {
    classes_[ClassOf(region)].emplace(KeyOf(region), std::move(value));
  }

  // Does nothing if `region` is not in the index.
  void Remove(const Region& region) {
    const auto found = classes_.find(ClassOf(region));
    if (found == classes_.end()) return;
    found->second.erase(KeyOf(region));
    if (found->second.empty()) classes_.erase(found);
  }

  // Calls `accept` with the value of each region that shares a byte with
  // `region`, until that returns true. Returns whether it did.
  template <typename Accept>
  bool Find(const Region& region, Accept accept) const {
    return std::ranges::any_of(classes_, [&](const auto& each) {
      return FindIn(each.first, each.second, region, accept);
    });
  }

 private:
  // The extents and the runs of a class's regions are below these powers of
  // two.
  struct Class {
    auto operator<=>(const Class&) const = default;

    int64_t extent;
    int64_t run;
    int64_t period;  // 1 for regions without gaps.
  };

  // Where a region begins: the number of the block of memory, with blocks as
  // large as the class's extent, and the offset into a period.
  using Key = std::tuple<int64_t, int64_t, const Region*>;
  using Entries = std::map<Key, Value>;

  static int64_t AddressOf(const Region& region) {
    return reinterpret_cast<intptr_t>(region.begin());
  }
  static Class ClassOf(const Region& region) {
    const auto above = [](uint64_t size) {
      return int64_t{1} << std::bit_width(size);
    };
    return {above(region.extent()), above(region.run()),
            std::max<int64_t>(region.period(), 1)};
  }
  static Key KeyOf(const Region& region) {
    const Class own = ClassOf(region);
    return {AddressOf(region) / own.extent, AddressOf(region) % own.period,
            &region};
  }

  template <typename Accept>
  static bool FindIn(const Class& in, const Entries& entries,
                     const Region& region, Accept& accept) {
    const auto find = [&](int64_t block, int64_t from, int64_t to) {
      for (auto entry = entries.lower_bound({block, from, nullptr});
           entry != entries.end() && entry->first < Key{block, to, nullptr};
           ++entry) {
        if (std::get<const Region*>(entry->first)->Overlaps(region) &&
            accept(entry->second)) {
          return true;
        }
      }
      return false;
    };
    // Compute the offsets into a period at which an overlapping region may
    // begin. The range may wrap around.
    const int64_t begin = AddressOf(region);
    const int64_t width =
        region.period() % in.period == 0 ? region.run() : region.extent();
    const int64_t from = ((begin - in.run) % in.period + in.period) % in.period;
    const int64_t to = from + std::min(in.run + width, in.period);

    for (int64_t block = begin / in.extent - 1;; ++block) {
      const auto next = entries.lower_bound({block, 0, nullptr});
      if (next == entries.end()) return false;
      block = std::get<0>(next->first);
      if (block * in.extent >= begin + region.extent()) return false;
      if (find(block, from, to) ||
          (to > in.period && find(block, 0, to - in.period))) {
        return true;
      }
    }
  }

  std::map<Class, Entries> classes_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_BUFFER_INDEX_H_
