#include "lockstep/internal/stacks/call_paths.h"

#include <map>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::internal::inline stacks {
namespace {

using Addresses = std::vector<uintptr_t>;

// The bits of `route` below the highest one select the calls, so routes of
// equal length end at the same stack depth.
[[gnu::noinline]] void Descend(unsigned route, CallPaths& paths,
                               Addresses& found) {
  [[maybe_unused]] volatile int after = 0;  // Keeps the calls apart.
  if (route == 1) {
    found = paths.Capture();
  } else if (route % 2 == 0) {
    Descend(route / 2, paths, found);
    after = 1;
  } else {
    Descend(route / 2, paths, found);
    after = 2;
  }
}

void TakeRoutes(CallPaths& paths, unsigned seed) {
  std::mt19937 random(seed);
  std::map<unsigned, Addresses> by_route;
  std::set<Addresses> distinct;
  for (int i = 0; i < 2000; ++i) {
    const unsigned route = 1 + random() % 63;
    Addresses found;
    Descend(route, paths, found);
    ASSERT_EQ(by_route.emplace(route, found).first->second, found) << route;
    distinct.insert(found);
  }
  EXPECT_EQ(distinct.size(), by_route.size());
}

TEST(CallPaths, TellsAllPathsApartAndUnwindsEachOnce) {
  CallPaths paths;
  TakeRoutes(paths, 1);
#ifdef __x86_64__
  EXPECT_EQ(paths.size(), 63);
#endif
}

TEST(CallPaths, ServesThreadsThatComeAndGo) {
  CallPaths paths;
  for (unsigned seed = 0; seed < 3; ++seed) {
    const std::jthread other([&] { TakeRoutes(paths, seed); });
    const std::jthread third([&] { TakeRoutes(paths, seed + 10); });
  }
}

}  // namespace
}  // namespace lockstep::internal::inline stacks
