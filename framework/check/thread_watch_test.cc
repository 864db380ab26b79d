#include "lockstep/check/thread_watch.h"

#include "gtest/gtest.h"

namespace lockstep::internal {
namespace {

using Rest = ThreadInfo::Rest;

// Thread 1 is in a known wait. `other` is thread 2 at each look.
template <typename Other>
ThreadWatch Watch(const Other& other, bool futures = false) {
  ThreadWatch watch;
  for (int look = 0; look < 2 * ThreadWatch::kQuietLooks; ++look) {
    ThreadInfo second = other(look);
    second.id = 2;
    watch.Look({{.id = 1, .rest = Rest::kParked}, second},
               {.waiting = {1}, .futures = futures}, {});
  }
  return watch;
}

auto Always(const ThreadInfo& info) {
  return [=](int) { return info; };
}

TEST(ThreadWatch, CountsAUsersThreadUnlessItMayBeInAFuture) {
  const auto parked = Always({.name = "test", .rest = Rest::kParked});
  EXPECT_TRUE(Watch(parked).may_act());
  EXPECT_FALSE(Watch(parked, /*futures=*/true).may_act());
  EXPECT_TRUE(Watch(Always({.rest = Rest::kOther}), true).may_act());
  const auto woken = [](int look) {
    return ThreadInfo{.rest = Rest::kParked, .sleeps = look};
  };
  EXPECT_TRUE(Watch(woken, true).may_act());
}

TEST(ThreadWatch, TakesNoWaitForAPoolOrAnUncheckedGroupForAFuture) {
  const auto may_act = [](const ThreadInfo& third, int collectives) {
    ThreadWatch watch;
    for (int look = 0; look < 4; ++look) {
      watch.Look({{.id = 1, .rest = Rest::kParked}, third},
                 {.futures = true, .collectives = collectives}, /*pools=*/{3});
    }
    return watch.may_act();
  };
  EXPECT_FALSE(may_act({.id = 3, .rest = Rest::kParked}, 1));
  EXPECT_TRUE(may_act({.id = 3, .rest = Rest::kAwake}, 1));
  const ThreadInfo worker{
      .id = 4, .name = "pt_gloo_runloop", .rest = Rest::kOther};
  EXPECT_FALSE(may_act(worker, 1));
  EXPECT_TRUE(may_act(worker, 0));
}

TEST(ThreadWatch, CountsAPoolsThreadWhileItHasATask) {
  ThreadInfo pool{.name = "pt_thread_pool", .rest = Rest::kParked};
  EXPECT_FALSE(Watch(Always(pool)).may_act());
  pool.rest = Rest::kNapping;
  EXPECT_TRUE(Watch(Always(pool)).may_act());
}

TEST(ThreadWatch, TellsABackendThatPollsFromOneThatWorks) {
  const auto loop = [](int awake_of_four, int64_t ticks) {
    return [=](int look) {
      return ThreadInfo{
          .name = "gloo_tcp_loop",
          .rest = look % 4 < awake_of_four ? Rest::kAwake : Rest::kOther,
          .cpu_ticks = look * ticks};
    };
  };
  EXPECT_FALSE(Watch(loop(4, 2)).may_act());
  EXPECT_TRUE(Watch(loop(2, 0)).quiet());
  EXPECT_FALSE(Watch(loop(4, 0)).quiet());
  EXPECT_FALSE(Watch(loop(0, 2)).quiet());
}

TEST(ThreadWatch, IsUnsureOfThreadsThatItCannotSee) {
  ThreadWatch watch;
  for (int look = 0; look < 20; ++look) watch.Look({}, {.waiting = {1}}, {});
  EXPECT_TRUE(watch.may_act());
  EXPECT_FALSE(watch.quiet());
}

}  // namespace
}  // namespace lockstep::internal
