#include "lockstep/check/internal/supervisor/thread_watch.h"

#include "gtest/gtest.h"

namespace lockstep::internal::inline check {
namespace {

using State = ThreadInfo::State;

constexpr AddressRange kFuture = {1000, 1100};

// Thread 1 is in a known wait. `other` gives thread 2 at each look.
template <typename Other>
ThreadWatch Watch(const Other& other, KnownThreads known = {}) {
  known.waiting = {1};
  ThreadWatch watch;
  for (int look = 0; look < 2 * ThreadWatch::kQuietLooks; ++look) {
    ThreadInfo second = other(look);
    second.id = 2;
    watch.Look({{.id = 1, .state = State::kParked}, second}, known);
  }
  return watch;
}

auto Always(const ThreadInfo& info) {
  return [=](int) { return info; };
}

KnownThreads With(ThreadRole role) { return {.roles = {{2, role}}}; }

TEST(ThreadWatch, CountsAUsersThreadUnlessItStaysParked) {
  const auto parked = Always({.state = State::kParked});
  const KnownThreads open = {.futures = {kFuture}};
  EXPECT_FALSE(Watch(parked).may_act());
  EXPECT_FALSE(Watch(parked, open).may_act());
  EXPECT_TRUE(Watch(parked, {.has_outside_events = true}).may_act());
  EXPECT_TRUE(Watch(Always({.state = State::kOther}), open).may_act());
  const auto woken = [](int look) {
    return ThreadInfo{.state = State::kParked, .sleeps = look};
  };
  EXPECT_TRUE(Watch(woken, open).may_act());
}

TEST(ThreadWatch, ExpectsASignalToWakeAThreadUnlessItIsInTheFutureItself) {
  ThreadInfo thread = {.state = State::kParked};
  thread.handles_signals = true;
  thread.futex = kFuture.end;
  EXPECT_TRUE(Watch(Always(thread), {.futures = {kFuture}}).may_act());
  thread.futex = kFuture.begin;
  EXPECT_FALSE(Watch(Always(thread), {.futures = {kFuture}}).may_act());
}

TEST(ThreadWatch, TakesNoWaitForAPoolOrAnUncheckedGroupForAFuture) {
  const auto may_act = [](ThreadRole role, State state, int stuck_workers) {
    ThreadWatch watch;
    for (int look = 0; look < 4; ++look) {
      watch.Look(
          {{.id = 1, .state = State::kParked}, {.id = 3, .state = state}},
          {.roles = {{3, role}},
           .futures = {kFuture},
           .stuck_workers = stuck_workers});
    }
    return watch.may_act();
  };
  EXPECT_FALSE(may_act(ThreadRole::kCompute, State::kParked, 1));
  EXPECT_TRUE(may_act(ThreadRole::kCompute, State::kAwake, 1));
  EXPECT_FALSE(may_act(ThreadRole::kGlooWorker, State::kOther, 1));
  EXPECT_TRUE(may_act(ThreadRole::kGlooWorker, State::kOther, 0));
  EXPECT_TRUE(may_act(ThreadRole::kGlooWorker, State::kSleeping, 1));
}

TEST(ThreadWatch, CountsAPoolsThreadWhileItHasATask) {
  const KnownThreads pool = With(ThreadRole::kTaskPool);
  EXPECT_FALSE(Watch(Always({.state = State::kParked}), pool).may_act());
  EXPECT_TRUE(Watch(Always({.state = State::kSleeping}), pool).may_act());
}

TEST(ThreadWatch, TellsABackendThatPollsFromOneThatWorks) {
  const auto loop = [](int awake_of_four, int64_t ticks) {
    return Watch(
        [=](int look) {
          return ThreadInfo{
              .state = look % 4 < awake_of_four ? State::kAwake : State::kOther,
              .cpu_ticks = look * ticks};
        },
        With(ThreadRole::kBackend));
  };
  EXPECT_FALSE(loop(4, 2).may_act());
  EXPECT_TRUE(loop(2, 0).quiet());
  EXPECT_FALSE(loop(4, 0).quiet());
  EXPECT_FALSE(loop(0, 2).quiet());
}

TEST(ThreadWatch, IsUnsureOfThreadsThatItCannotSee) {
  ThreadWatch watch;
  for (int look = 0; look < 20; ++look) watch.Look({}, {.waiting = {1}});
  EXPECT_TRUE(watch.may_act());
  EXPECT_FALSE(watch.quiet());
}

}  // namespace
}  // namespace lockstep::internal::inline check
