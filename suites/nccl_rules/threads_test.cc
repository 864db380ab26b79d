// The order of calls that come from several threads, or from callbacks.

#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>
#include <optional>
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
     "ranks 0-1 may hang on NCCL\n", "1. recv, thread ", "in no fixed order",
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

RULE(AllOrdersOfThreeThreadsAreChecked, NotCompared(Eager(3)), kDeadlock,
     "in no fixed order") {
  WarmUp();
  const auto exchange = [] { return std::vector{Send(0), Receive(0)}; };
  if (Rank() == 0) {
    const std::jthread threads[] = {std::jthread([] { Receive(1)->wait(); }),
                                    std::jthread([] { Receive(2)->wait(); })};
    Send(1)->wait();
  } else if (Rank() == 2) {
    Send(0)->wait();
  } else {
    Faulty() ? WaitForAll(exchange()) : WaitForAll({InBatch(exchange)});
  }
}

// Rank 0 gets away with it if `send` comes late.
void ReceiveBeside(absl::FunctionRef<void()> send) {
  if (Rank() == 1) return WaitForAll({Send(0), Receive(0)});
  const std::jthread sender(send);
  Receive(1)->wait();
}

DIST_TEST(UnorderedThreads, AreFoundBesideHeartbeats,
          NotCompared(Nccl(2).FailsWith(kDeadlock, {"in no fixed order"}))) {
  const auto start_heartbeat = [] {
    std::thread([] { absl::SleepFor(absl::Hours(1)); }).detach();
  };
  start_heartbeat();
  WarmUp();
  start_heartbeat();
  AllReduce()->wait();
  ReceiveBeside([] {
    absl::SleepFor(absl::Milliseconds(20));
    Send(1)->wait();
  });
}

DIST_TEST(UnorderedThreads, AreFoundAfterAWaitThatTimesOut,
          NotCompared(Nccl(2).FailsWith(kDeadlock, {"in no fixed order"}))) {
  WarmUp();
  ReceiveBeside([] {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable().wait_for(lock, std::chrono::milliseconds(20),
                                       [] { return false; });
    Send(1)->wait();
  });
}

DIST_TEST(UnorderedThreads, AreFoundThoughOneWasSlowBefore,
          NotCompared(Nccl(2).FailsWith(kDeadlock, {"in no fixed order"}))) {
  const GroupPtr other = WarmUp(NewGroup({0, 1}));
  WarmUp();
  std::future<void> loaded = std::async(
      std::launch::async, [&] { AllReduce(Filled(1), other)->wait(); });
  // This loop lasts until the hold of that call has expired.
  while (loaded.wait_for(std::chrono::milliseconds(5)) !=
         std::future_status::ready) {
  }
  AllReduce()->wait();
  if (Rank() == 1) return WaitForAll({Send(0), Receive(0)});
  const std::jthread receiver([] { Receive(1)->wait(); });
  absl::SleepFor(absl::Milliseconds(20));
  Send(1)->wait();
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
     "float32[1]", "float32[2]", "from threads in no fixed order") {
  const GroupPtr groups[] = {Group(), Faulty() ? Group() : NewGroup({0, 1})};
  const auto reduce = [&](int i) {
    AllReduce(Filled(1).slice(0, 0, i + 1), groups[i])->wait();
  };
  InParallel(
      /*late=*/Rank(), [&] { reduce(Rank()); }, [&] { reduce(Next()); });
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

// Either order of the receives fits one order of the sends.
class ThreadsOfOneRank : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, ThreadsOfOneRank, testing::Values(1, 2));

DIST_TEST_P(ThreadsOfOneRank, CanSwapTheirSends,
            NotCompared(Nccl(2).FailsWith(
                kCollectiveMismatch, {"from threads in no fixed order"}))) {
  const auto of_size = [](int size) { return Filled(0).slice(0, 0, size); };
  if (Rank() == 1)
    return WaitForAll(
        {Receive(0, of_size(GetParam())), Receive(0, of_size(3 - GetParam()))});
  InParallel(/*late=*/0, [&] { Send(1, of_size(1))->wait(); },
             [&] { Send(1, of_size(2))->wait(); });
}

DIST_TEST_P(ThreadsOfOneRank, CanSwapSendsThatDifferOnlyInTheirLabels,
            NotCompared(Nccl(2).FailsWith(
                kCollectiveMismatch, {"from threads in no fixed order"}))) {
  const auto transfer = [](int number) {
    // A send without a label fits either receive, and the other send does not.
    std::optional<CallLabel> label;
    if (Rank() == 1 || number == 1)
      label.emplace(number == 1 ? "keys" : "values");
    return Rank() == 0 ? Send(1) : Receive(0);
  };
  if (Rank() == 1)
    return WaitForAll({transfer(GetParam()), transfer(3 - GetParam())});
  InParallel(/*late=*/0, [&] { transfer(1)->wait(); },
             [&] { transfer(2)->wait(); });
}

DIST_TEST(APoolOfThreads, MayMakeEqualCallsInAnyOrder, NotCompared(Nccl(2))) {
  const auto make_calls = []() {
    for (int i = 0; i < 200; ++i) {
      const at::Tensor data = Filled(Rank() + 1);
      AllReduce(data)->wait();
      ASSERT_EQ(First(data), 3);
    }
  };
  std::vector<std::jthread> pool(4);
  for (std::jthread& thread : pool) thread = std::jthread(make_calls);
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

DIST_TEST(ACallback, MayWaitForTheCallWhoseCallbackAddedIt,
          NotCompared(Nccl(2))) {
  WarmUp();
  if (Rank() == 1) Sync();
  const WorkPtr first = AllReduce();
  if (Rank() == 1) {
    absl::SleepFor(absl::Milliseconds(50));
    return WaitForAll({first, AllReduce(), AllReduce()});
  }
  first->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) {
    AllReduce()->getFuture()->addCallback(
        [=](c10::ivalue::Future& /*done*/) { first->wait(); });
  });
  Sync();
  AllReduce()->wait();
}

DIST_TEST(ACallback, OfAResultKeepsNoCollectiveWaiting, NotCompared(Nccl(2))) {
  const GroupPtr side = WarmUp(NewGroup({0, 1}));
  WarmUp();
  if (Rank() == 1) Receive(0, Filled(0), side)->wait();
  AllReduce()->getFutureResult()->addCallback(
      [](c10::ivalue::Future& /*done*/) {});
  const WorkPtr second = AllReduce();
  if (Rank() == 0) Send(1, Filled(0), side)->wait();
  second->wait();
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

// A collective of another thread overtakes a callback that is blocked for some
// milliseconds, unless it waits for a peer.
DIST_TEST(ACallback, KeepsItsPlaceWhileItWaitsForASlowPeer,
          NotCompared(Nccl(2))) {
  WarmUp();
  const auto reduce = [](int count) {
    return AllReduce(Filled(1).slice(0, 0, count));
  };
  if (Rank() == 1) {
    Sync();
    reduce(1)->wait();
    absl::SleepFor(absl::Milliseconds(100));
    return WaitForAll({reduce(2), reduce(3), reduce(4)});
  }
  reduce(1)->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) {
    reduce(2)->wait();
    reduce(3)->wait();
  });
  Sync();
  std::async(std::launch::async, [&] { reduce(4)->wait(); }).get();
}

DIST_TEST(ACallback, MayHandACollectiveToAnotherThread, NotCompared(Nccl(2))) {
  const at::Tensor sum = Filled(1);
  AllReduce(sum)->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) {
    std::thread([&] { AllReduce(sum)->wait(); }).join();
  });
  AllReduce(sum)->wait();
  EXPECT_EQ(First(sum), 8);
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

// NCCL runs both programs. On the CPU the second collective blocks rank 0.
RULE(ADeadlockBehindACallbackSaysThatItIsTheCpus, NotCompared(Nccl(2)),
     kDeadlock, "which a CPU cannot show") {
  const GroupPtr side = WarmUp(NewGroup({0, 1}));
  WarmUp();
  if (Rank() == 1) Receive(0, Filled(0), side)->wait();
  const auto send = [&] {
    if (Rank() == 0) Send(1, Filled(0), side)->wait();
  };
  AllReduce()->getFuture()->addCallback([](c10::ivalue::Future& /*done*/) {});
  if (!Faulty()) send();
  const WorkPtr second = AllReduce();
  if (Faulty()) send();
  second->wait();
}

// On NCCL the callback takes the lock again on the thread that holds it.
RULE(ACallbackThatNeedsALockIsOvertaken, NotCompared(Nccl(2)), kError,
     "cannot keep NCCL's order") {
  WarmUp();
  static std::recursive_mutex mutex;
  // The Twin would time out if Lockstep did not see who holds the mutex.
  for (int i = Faulty() ? 1 : 10; i > 0; --i) {
    std::unique_lock lock(mutex);
    if (Rank() == 1) Sync();
    const WorkPtr first = AllReduce();
    const auto done = first->getFuture()->then(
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
    first->wait();
    lock.unlock();
    done->wait();
  }
}

}  // namespace
}  // namespace lockstep::nccl_rules
