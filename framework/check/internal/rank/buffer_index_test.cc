#include "lockstep/check/internal/rank/buffer_index.h"

#include <deque>
#include <random>
#include <set>
#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline check {
namespace {

// Returns a random region. Most are small, and many have the same strides.
Region AnyRegion(std::string& memory, std::mt19937& random) {
  const auto below = [&](int64_t limit) {
    return static_cast<int64_t>(random() % limit);
  };
  char* const begin = &memory[below(4096)];
  if (below(2) == 0) {
    return Region(begin, /*element_size=*/1, {below(int64_t{2} << below(10))},
                  {1 + below(3)});
  }
  return Region(begin, /*element_size=*/1,
                {1 + below(3), 1 + below(8), 1 + below(9)},
                {300 * below(4), 25 * below(5), 1});
}

TEST(BufferIndex, FindsWhatALookAtAllRegionsFinds) {
  std::mt19937 random(1);
  std::string memory(8192, '.');
  std::deque<Region> regions;
  BufferIndex<const Region*> index;
  for (int step = 0; step < 5000; ++step) {
    regions.push_back(AnyRegion(memory, random));
    index.Add(regions.back(), &regions.back());
    if (regions.size() > 50) {
      index.Remove(regions.front());
      regions.pop_front();
    }

    const Region probe = AnyRegion(memory, random);
    std::set<const Region*> expected;
    for (const Region& each : regions) {
      if (each.Overlaps(probe)) expected.insert(&each);
    }
    std::set<const Region*> found;
    ASSERT_FALSE(index.Find(
        probe, [&](const Region* each) { return !found.insert(each).second; }));
    ASSERT_EQ(found, expected) << step;
    ASSERT_EQ(index.Find(probe, [](const Region*) { return true; }),
              !expected.empty());
  }
}

}  // namespace
}  // namespace lockstep::internal::inline check
