#ifndef LOCKSTEP_INTERNAL_BASE_ALL_RANKS_H_
#define LOCKSTEP_INTERNAL_BASE_ALL_RANKS_H_

#include <cstddef>
#include <numeric>
#include <vector>

namespace lockstep::internal::inline base {

// Returns the ranks from 0 to `world_size` - 1.
inline std::vector<int> AllRanks(size_t world_size) {
  std::vector<int> all(world_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_ALL_RANKS_H_
