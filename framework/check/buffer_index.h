// Finds the regions of memory that overlap a given one, without a look at all
// of them.

#ifndef LOCKSTEP_CHECK_BUFFER_INDEX_H_
#define LOCKSTEP_CHECK_BUFFER_INDEX_H_

#include <bit>
#include <cstdint>
#include <map>
#include <utility>

#include "lockstep/check/region.h"

namespace lockstep::internal {

// A region that overlaps another begins at most its own extent before it.
// Regions are therefore kept in classes whose extents differ by less than a
// factor of two, so that one large region does not widen the search among many
// small ones.
template <typename Value>
class BufferIndex {
 public:
  // `region` must stay where it is until it is removed.
  void Add(const Region& region, Value value) {
    classes_[ClassOf(region)].emplace(KeyOf(region), std::move(value));
  }

  // Does nothing for a region that is not there.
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
    const intptr_t begin = KeyOf(region).first;
    for (const auto& [bits, entries] : classes_) {
      const intptr_t longest = intptr_t{1} << bits;
      for (auto entry = entries.lower_bound({begin - longest, nullptr});
           entry != entries.end() &&
           entry->first.first < begin + region.extent();
           ++entry) {
        if (entry->first.second->Overlaps(region) && accept(entry->second))
          return true;
      }
    }
    return false;
  }

 private:
  using Key = std::pair<intptr_t, const Region*>;

  static Key KeyOf(const Region& region) {
    return {reinterpret_cast<intptr_t>(region.begin()), &region};
  }
  static int ClassOf(const Region& region) {
    return std::bit_width(static_cast<uint64_t>(region.extent()));
  }

  std::map<int, std::map<Key, Value>> classes_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_BUFFER_INDEX_H_
