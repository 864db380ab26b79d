// Waits that can never end, and waits that still can. A rank sleeps here only
// to test that a slow rank is not taken for a deadlock.

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "ATen/Parallel.h"
#include "absl/time/clock.h"
#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

using std::chrono::milliseconds;

World Deadlocks(std::vector<std::string> texts, int size = 2) {
  return Ranks(size).FailsWith(kDeadlock, std::move(texts));
}

// Sleeps several times as long as it takes to find a deadlock.
void BeSlow() { absl::SleepFor(absl::Milliseconds(600)); }

DIST_TEST(
    Deadlock, OfReceivesInARing,
    Deadlocks({"ranks 0-2 wait for what can no longer happen",
               "rank 2  waiting for rank 0  at recv float32[4] from rank 0"},
              3)) {
  Receive((Rank() + 1) % 3)->wait();
}

DIST_TEST(
    Deadlock, ByAWrongTag,
    Deadlocks({"rank 0 sends with tag 3, and rank 1 receives with tag 4"})) {
  (Rank() == 0 ? Send(1, at::ones({4}), 3) : Receive(0, at::ones({4}), 4))
      ->wait();
}

DIST_TEST(Deadlock, OfGroupsInOppositeOrders,
          Deadlocks({"(call 1 in group \"group1\" of ranks 0-1)",
                     "(call 1 in group \"world\")"})) {
  GroupPtr groups[] = {Group(), NewGroup({0, 1})};
  AllReduce(at::ones({4}), groups[Rank()])->wait();
  AllReduce(at::ones({4}), groups[1 - Rank()])->wait();
}

DIST_TEST(Deadlock, WithARankThatHasFinished,
          Deadlocks({"ranks 0,2  waiting for rank 1", "rank  1    had finished",
                     "last agreed: call 1 in group \"world\", barrier"},
                    3)) {
  Group()->barrier()->wait();
  if (Rank() != 1) AllReduce()->wait();
}

DIST_TEST(Deadlock, WithARankAtSync,
          Deadlocks({"rank 1  waiting for rank 0  at Sync()"})) {
  if (Rank() == 0) AllReduce()->wait();
  Sync();
}

DIST_TEST(Deadlock, AtACheckThatOneRankLeavesOut,
          Deadlocks({"at EXPECT_REPLICATED()", "deadlock_test.cc:"})) {
  if (Rank() == 0) {
    EXPECT_REPLICATED(1);
  }
}

DIST_TEST(Deadlock, OfARootWhoseBroadcastNobodyTakes,
          Deadlocks({"broadcast"})) {
  if (Rank() == 0) Broadcast(at::ones({4}))->wait();
}

DIST_TEST(Deadlock, InAFuture, Deadlocks({"rank 0  waiting for rank 1"})) {
  if (Rank() == 0) AllReduce()->getFuture()->wait();
}

DIST_TEST(Deadlock, OfAReceiveFromAnyRank,
          Deadlocks({"waiting for one of ranks 1-2"}, 3)) {
  if (Rank() == 0) ReceiveAny()->wait();
}

DIST_TEST(Deadlock, OfSomeWhileOthersWork, Deadlocks({"ranks 0-1 wait"}, 4)) {
  const GroupPtr others = NewGroup({2, 3});
  if (!others) Receive(1 - Rank())->wait();
  while (true) AllReduce(at::ones({4}), others)->wait();
}

DIST_TEST(Deadlock, OfTwoThreadsOfARank, Deadlocks({"tag 1", "tag 2"})) {
  if (Rank() == 1) return;
  const std::jthread other([] { Receive(1, at::ones({4}), 1)->wait(); });
  Receive(1, at::ones({4}), 2)->wait();
}

void UseThePools() {
  at::ones({1 << 20}).exp();
  std::promise<void> done;
  at::launch([&] { done.set_value(); });
  done.get_future().wait();
}

DIST_TEST(Deadlock, BesideLibTorchsPools, Deadlocks({}).Threads(3)) {
  UseThePools();
  if (Rank() == 0) AllReduce()->wait();
}

DIST_TEST(Deadlock, BesidePoolsThatTheTestHasSized, Deadlocks({})) {
  at::set_num_threads(3);
  UseThePools();
  if (Rank() == 0) AllReduce()->wait();
}

DIST_TEST(Deadlock, IsOutrankedByAFailure,
          Ranks(2).FailsWith(kAssertion, {"who waited for whom"})) {
  EXPECT_EQ(Rank(), 0);
  Receive(1 - Rank())->wait();
}

World LeftToTheDeadline() {
  return World(2)
      .Timeout(absl::Seconds(1))
      .FailsWith(kTimeout,
                 {"rank 0  waiting for rank 1  at allreduce", "last calls"});
}

DIST_TEST(Unsure, WhereDeadlocksAreAllowed, LeftToTheDeadline()) {
  const Allow allow(kDeadlock);
  if (Rank() == 0) AllReduce()->wait();
}

DIST_TEST(Unsure, WhileARankPolls,
          World(2)
              .Timeout(absl::Seconds(1))
              .FailsWith(kTimeout, {"last calls:\n    rank 0  allreduce"})) {
  if (Rank() == 1) return;
  const WorkPtr work = AllReduce();
  while (!work->isCompleted()) std::this_thread::yield();
}

DIST_TEST(NoDeadlock, WithASlowRank, Ranks(3)) {
  if (Rank() == 2) BeSlow();
  if (Rank() > 0) (Rank() == 2 ? Send(1) : Receive(2))->wait();
  AllReduce()->getFuture()->wait();
}

DIST_TEST(NoDeadlock, InAWaitWithATimeout, Ranks(2)) {
  if (Rank() == 0) {
    EXPECT_THROW(AllReduce()->wait(milliseconds(600)), std::exception);
  }
  Sync();
}

DIST_TEST(NoDeadlock, InAReceiveWithATimeout, Ranks(2)) {
  if (Rank() == 0) {
    EXPECT_THROW(Receive(1)->wait(milliseconds(600)), std::exception);
  }
}

DIST_TEST(NoDeadlock, InACallWithATimeout, Ranks(2)) {
  if (Rank() == 0) {
    EXPECT_THROW(Group()->getDefaultBackend()->monitoredBarrier(
                     {.timeout = milliseconds(600)}),
                 std::exception);
  }
}

DIST_TEST(NoDeadlock, InAGroupWithAShortTimeout, Ranks(2)) {
  Group()->getDefaultBackend()->setTimeout(milliseconds(600));
  if (Rank() == 0) {
    EXPECT_THROW(AllReduce()->wait(), std::exception);
  }
}

// Both ranks first wait to receive. `later` must arrange for each rank's send
// to run while it waits.
void ReceiveFirst(const std::function<void(std::function<void()>)>& later) {
  const auto sent = std::make_shared<std::promise<void>>();
  later([sent] {
    BeSlow();
    Send(1 - Rank())->wait();
    sent->set_value();
  });
  Receive(1 - Rank())->wait();
  sent->get_future().wait();
}

DIST_TEST(NoDeadlock, ThatAnotherThreadEnds, Ranks(2)) {
  ReceiveFirst([](std::function<void()> send) {
    std::thread(std::move(send)).detach();
  });
}

DIST_TEST(NoDeadlock, ThatAThreadWithTheNameOfOneOfGloosEnds, Ranks(2)) {
  for (const char* name : {"gloo_tcp_loop", "pt_gloo_runloop"}) {
    // A new thread inherits the name.
    pthread_setname_np(pthread_self(), name);
    ReceiveFirst([](std::function<void()> send) {
      std::thread(std::move(send)).detach();
    });
  }
}

DIST_TEST(NoDeadlock, ThatASignalHandlerEnds, Ranks(2)) {
  if (Rank() == 1) {
    Receive(0)->wait();
    AllReduce()->wait();
    return;
  }
  static sem_t signalled;
  sem_init(&signalled, 0, 0);
  std::signal(SIGALRM, [](int) { sem_post(&signalled); });
  alarm(1);
  const auto future = AllReduce()->getFuture();
  TEMP_FAILURE_RETRY(sem_wait(&signalled));
  Send(1)->wait();
  future->wait();
}

DIST_TEST(NoDeadlock, ThatACallbackOfAnUncheckedCallEnds, Ranks(2)) {
  const GroupPtr other = NewGroup({0, 1});
  Tensors tensors = {at::ones({4})};
  if (Rank() == 1) Sync();
  const WorkPtr work = Unwrap(other->getDefaultBackend())->allreduce(tensors);
  if (Rank() == 1) {
    work->wait();
    Receive(0)->wait();
    Send(0)->wait();
    return;
  }
  const auto sent = work->getFuture()->then(
      [](c10::ivalue::Future&) {
        BeSlow();
        return c10::IValue(Send(1)->wait());
      },
      c10::BoolType::get());
  Sync();
  Receive(1)->wait();
  sent->wait();
}

DIST_TEST(NoDeadlock, ThatATaskInAPoolEnds, Ranks(2)) {
  ReceiveFirst([](std::function<void()> send) { at::launch(std::move(send)); });
}

DIST_TEST(NoDeadlock, ThatAFuturesCallbackEnds, Ranks(2)) {
  // Only rank 0's callback is sure to run on a thread of Gloo's.
  if (Rank() == 1) {
    Sync();
    AllReduce()->wait();
    Receive(0)->wait();
  } else {
    AllReduce()->getFuture()->addCallback([](c10::ivalue::Future&) {
      BeSlow();
      Send(1)->wait();
    });
    Sync();
  }
  Sync();
}

DIST_TEST(NoDeadlock, ThatAThreadFromACallbackEnds, Ranks(2)) {
  if (Rank() == 1) Sync();
  const auto future = AllReduce()->getFuture();
  ReceiveFirst([&](const std::function<void()>& send) {
    future->addCallback(
        [=](c10::ivalue::Future&) { std::thread(send).detach(); });
    if (Rank() == 0) Sync();
  });
}

DIST_TEST(NoDeadlock, WhereAGatherCompletesBeforeAllHaveCome, Ranks(3)) {
  if (Rank() == 2) Receive(1)->wait();
  Tensors input = {at::ones({1 << 22})};
  Lists outputs;
  if (Rank() == 0) outputs = {at::empty({3, 1 << 22}).unbind()};
  Group()->gather(outputs, input)->wait();
  if (Rank() == 1) Send(2)->wait();
}

}  // namespace
}  // namespace lockstep::checker_test
