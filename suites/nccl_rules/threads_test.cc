// The order of calls that come from several threads, or from callbacks.

#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

// Runs `first` on a new thread and `second` on this one. On the rank `late`,
// the new thread is slow to start, which by itself would make the order safe.
void InParallel(int late, absl::FunctionRef<void()> first,
                absl::FunctionRef<void()> second) {
  const std::jthread thread([&] {
    if (Rank() == late) absl::SleepFor(absl::Milliseconds(20));
    first();
  });
  second();
}

RULE(AReceivingThreadSharesItsStream, NotCompared(Nccl(2)), kDeadlock,
     "ranks 0-1 may hang on NCCL\n", "in no fixed order",
     "give each thread a group of its own") {
  const GroupPtr world = WarmUp();
  const GroupPtr to[] = {world, Faulty() ? world : WarmUp(NewGroup({0, 1}))};
  InParallel(
      /*late=*/0, [&] { Receive(Next(), Filled(0), to[Rank()])->wait(); },
      [&] { Send(Next(), Filled(0), to[Next()])->wait(); });
}

// Rank 0 gets away with it if its receive goes first, as it does here.
RULE(BothOrdersOfTwoThreadsAreChecked, NotCompared(Eager(2)), kDeadlock,
     "may hang on NCCL", "in no fixed order") {
  WarmUp();
  const auto exchange = [] { return std::vector{Send(0), Receive(0)}; };
  if (Rank() == 0) {
    InParallel(
        /*late=*/0, [] { Send(1)->wait(); }, [] { Receive(1)->wait(); });
  } else if (Faulty()) {
    WaitForAll(exchange());
  } else {
    InBatch(exchange)->wait();
  }
}

void PassAlongTheRing() {
  WarmUp();
  InParallel(
      /*late=*/0, [] { Receive(Previous())->wait(); },
      [] { Send(Next())->wait(); });
}

DIST_TEST(ThreadsOfARing, ShareAStreamIfTheGroupIsEager,
          NotCompared(Nccl(3).FailsWith(
              kDeadlock, {"may hang on NCCL if the group is eager",
                          "in no fixed order"}))) {
  PassAlongTheRing();
}

DIST_TEST(ThreadsOfARing, DoNotIfItIsLazy, Lazy(3)) { PassAlongTheRing(); }

RULE(CollectivesOfTwoThreadsCanSwap, NotCompared(Nccl(2)), kCollectiveMismatch,
     "the shape") {
  const GroupPtr other = Faulty() ? Group() : NewGroup({0, 1});
  const auto reduce = [](int count, const GroupPtr& group) {
    AllReduce(Filled(1).slice(0, 0, count), group)->wait();
  };
  InParallel(
      /*late=*/Rank(), [&] { reduce(1, other); }, [&] { reduce(2, Group()); });
}

RULE(SendsOfTwoThreadsCanSwap, NotCompared(Nccl(2)), kCollectiveMismatch,
     "NCCL ignores tags") {
  const GroupPtr groups[] = {Group(), Faulty() ? Group() : NewGroup({0, 1})};
  const auto transfer = [&](int tag) {
    (Rank() == 0 ? Send(1, Filled(0), groups[tag], tag)
                 : Receive(0, Filled(0), groups[tag], tag))
        ->wait();
  };
  InParallel(/*late=*/Rank(), [&] { transfer(1); }, [&] { transfer(0); });
}

DIST_TEST(ThreadsThatTakeTurns, MayShareAStream, Nccl(2)) {
  WarmUp();
  const auto transfer = [](int from) {
    return Rank() == from ? Send(Next()) : Receive(Next());
  };
  for (int i = 0; i < 8; ++i) {
    std::promise<WorkPtr> first;
    InParallel(
        /*late=*/i % 3, [&] { first.set_value(transfer(0)); },
        [&] { WaitForAll({first.get_future().get(), transfer(1)}); });
  }
}

DIST_TEST(AThreadForEachPeer, MayShareTheStreamOfAnEagerGroup, Nccl(3)) {
  WarmUp();
  const auto serve = [](int peer) {
    Receive(peer)->wait();
    Send(peer)->wait();
  };
  if (Rank() == 0)
    return InParallel(/*late=*/0, [&] { serve(1); }, [&] { serve(2); });
  Send(0)->wait();
  Receive(0)->wait();
}

DIST_TEST(ACallback, MayWaitForALaterCall, Nccl(2)) {
  const at::Tensor sum = Filled(1);
  AllReduce(sum)
      ->getFuture()
      ->then(
          [&](c10::ivalue::Future& /*done*/) {
            AllReduce(sum)->getFuture()->waitAndThrow();
            return c10::IValue();
          },
          c10::NoneType::get())
      ->waitAndThrow();
  EXPECT_EQ(First(sum), 4);
}

// Each of `sums` is reduced in a callback of the call before it.
void ReduceInCallbacks(absl::Span<const at::Tensor> sums) {
  if (sums.empty()) return;
  AllReduce(sums[0])->getFuture()->addCallback(
      [sums](c10::ivalue::Future& /*done*/) {
        ReduceInCallbacks(sums.subspan(1));
      });
}

RULE(CallbacksCallBeforeTheirThreadGoesOn, NotCompared(Nccl(2)),
     kCollectiveMismatch, "the shape") {
  WarmUp();
  // Callbacks may outlive the body if it fails.
  static Tensors sums;
  for (const int count : {1, 2, 3, 4})
    sums.push_back(Filled(1).slice(0, 0, count));
  if (Rank() == 0) {
    ReduceInCallbacks({sums.data(), 3});
    AllReduce(sums[3])->wait();
  } else {
    // Rank 0 has long been able to make its last call by then.
    absl::SleepFor(absl::Milliseconds(50));
    for (const int i :
         Faulty() ? std::vector{0, 3, 1, 2} : std::vector{0, 1, 2, 3})
      AllReduce(sums[i])->wait();
  }
  EXPECT_EQ(First(sums[3]), 2);
}

// The peer is so late that a callback which waited for a lock would be
// overtaken.
DIST_TEST(ACallback, KeepsItsPlaceWhileItWaitsForASlowPeer,
          NotCompared(Nccl(2))) {
  WarmUp();
  const auto reduce = [](int count) {
    return AllReduce(Filled(1).slice(0, 0, count));
  };
  if (Rank() == 1) {
    Sync();
    reduce(1)->wait();
    absl::SleepFor(absl::Milliseconds(1300));
    return WaitForAll({reduce(2), reduce(3), reduce(4)});
  }
  reduce(1)->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) {
    reduce(2)->wait();
    reduce(3)->wait();
  });
  Sync();
  reduce(4)->wait();
}

DIST_TEST(ACallback, ThatWaitsForEverIsADeadlock,
          NotCompared(Nccl(2).FailsWith(kDeadlock))) {
  const GroupPtr other = WarmUp(NewGroup({0, 1}));
  if (Rank() == 1) Sync();
  AllReduce()->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) {
    if (Rank() == 0) AllReduce(Filled(1), other)->wait();
  });
  if (Rank() == 0) Sync();
  AllReduce()->wait();
}

// On NCCL the callback takes the lock again on the thread that holds it.
RULE(ACallbackThatNeedsALockIsOvertaken, NotCompared(Nccl(2)), kError,
     "cannot keep NCCL's order") {
  WarmUp();
  static std::recursive_mutex mutex;
  // The Twin would time out if each turn took as long as the first.
  for (int i = Faulty() ? 1 : 30; i > 0; --i) {
    std::unique_lock lock(mutex);
    if (Rank() == 1) Sync();
    const auto done = AllReduce()->getFuture()->then(
        [](c10::ivalue::Future& /*done*/) {
          if (Rank() == 1) return c10::IValue();
          const std::scoped_lock in_callback(mutex);
          if (Faulty()) AllReduce();
          return c10::IValue();
        },
        c10::NoneType::get());
    if (Rank() == 0) Sync();
    const at::Tensor sum = Filled(1);
    AllReduce(sum)->wait();
    EXPECT_EQ(First(sum), 2);
    lock.unlock();
    done->wait();
  }
}

}  // namespace
}  // namespace lockstep::nccl_rules
