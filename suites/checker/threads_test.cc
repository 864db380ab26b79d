// Deadlocks in ranks that have threads of their own. A thread sleeps here only
// to test that a slow one is not taken for a deadlock.

#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <ctime>
#include <future>
#include <latch>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

World OnBothBackends(int size = 2) {
  return Ranks(size).Backends(Backend::kGloo, Backend::kNcclOnCpu);
}

World StuckWith(std::vector<std::string> texts) {
  return OnBothBackends().FailsWith(kDeadlock, std::move(texts));
}

// This is longer than it takes to find a rank that is blocked in no call.
void TakeLong() { absl::SleepFor(absl::Milliseconds(900)); }

void AwaitLogLines() {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable().wait(lock, [] { return false; });
}

// Rank 0 waits for rank 1, which waits for it at a barrier.
void WaitForEachOther() {
  Rank() == 0 ? static_cast<void>(Receive(1)->wait()) : Sync();
}

DIST_TEST(ThreadedDeadlock, BesideAnIdleLogger,
          StuckWith({"waiting for rank 1", "AwaitLogLines"})) {
  std::thread(AwaitLogLines).detach();
  WaitForEachOther();
}

DIST_TEST(ThreadedDeadlock, InAThreadThatIsJoined,
          StuckWith({"waiting for rank 1", "a join", "threads_test.cc:"})) {
  std::thread(WaitForEachOther).join();
}

DIST_TEST(ThreadedDeadlock, InAnAsyncTask, StuckWith({"waiting for rank 1"})) {
  std::async(std::launch::async, WaitForEachOther).get();
}

void LockInOrder(std::mutex& first, std::mutex& second, std::latch& both) {
  const std::scoped_lock outer(first);
  both.arrive_and_wait();
  const std::scoped_lock inner(second);
}

DIST_TEST(ThreadedDeadlock, OfTwoLocksOfOneRank,
          StuckWith({"rank 1 waits for what", "blocked", "LockInOrder"})) {
  if (Rank() == 0) return;
  std::mutex a;
  std::mutex b;
  std::latch both(2);
  const std::jthread other([&] { LockInOrder(a, b, both); });
  LockInOrder(b, a, both);
}

DIST_TEST(ThreadedDeadlock, OfAPeerThatIsBlockedInNoCall,
          StuckWith({"waiting for rank 1", "AwaitLogLines"})) {
  if (Rank() == 1) AwaitLogLines();
  AllReduce()->wait();
}

void BeatForEver() {
  while (true) absl::SleepFor(absl::Milliseconds(50));
}

DIST_TEST(AHeartbeat, LeavesTheVerdictToTheDeadline,
          World(2)
              .Timeout(absl::Seconds(1))
              .FailsWith(kTimeout,
                         {"on another thread", "BeatForEver", "AwaitLogLines",
                          "rank 0  waiting for rank 1"})) {
  std::thread(Rank() == 0 ? BeatForEver : AwaitLogLines).detach();
  WaitForEachOther();
}

DIST_TEST(NoThreadedDeadlock, WhileAJoinedThreadIsSlow, OnBothBackends()) {
  std::thread(AwaitLogLines).detach();
  if (Rank() == 1) std::async(std::launch::async, TakeLong).get();
  std::thread([] { AllReduce()->wait(); }).join();
}

DIST_TEST(NoThreadedDeadlock, InAWaitWithATimeout, Ranks(2)) {
  if (Rank() == 1)
    std::promise<void>().get_future().wait_for(std::chrono::milliseconds(900));
  AllReduce()->wait();
}

DIST_TEST(NoThreadedDeadlock, ThatAnotherProcessEnds, Ranks(2).NoGroup()) {
  const std::string path = SharedDir() / "semaphore";
  const int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  ASSERT_EQ(ftruncate(file, sizeof(sem_t)), 0);
  auto* const shared = static_cast<sem_t*>(mmap(
      nullptr, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  if (Rank() == 0) sem_init(shared, /*pshared=*/1, 0);
  Sync();
  if (Rank() == 0) TakeLong();
  EXPECT_EQ(Rank() == 0 ? sem_post(shared) : sem_wait(shared), 0);
}

DIST_TEST(NoThreadedDeadlock, ThatATimerEnds, Ranks(1)) {
  static sem_t fired;
  sem_init(&fired, 0, 0);
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD;
  event.sigev_notify_function = [](sigval) { sem_post(&fired); };
  timer_t timer;
  ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
  const itimerspec once = {.it_value = {.tv_sec = 1}};
  timer_settime(timer, 0, &once, nullptr);
  EXPECT_EQ(sem_wait(&fired), 0);
}

DIST_TEST(NoThreadedDeadlock, InAnUncheckedCallAfterAFreeze,
          Ranks(2).Inject(Fault::Freeze(1, AtPoint("end")))) {
  Sync();
  FaultPoint("end");
  Tensors tensors = {at::ones({4})};
  c10d::AllreduceOptions options;
  options.timeout = std::chrono::milliseconds(1500);
  EXPECT_THROW(
      Unwrap(Group()->getDefaultBackend())->allreduce(tensors, options)->wait(),
      std::exception);
}

DIST_TEST(NoThreadedDeadlock, InACallThatIsNotChecked, OnBothBackends()) {
  const auto backend = Unwrap(Group()->getDefaultBackend());
  Tensors tensors = {at::ones({4})};
  for (const bool is_collective : {false, false, true}) {
    if (Rank() == 1) TakeLong();
    (is_collective ? backend->allreduce(tensors)
     : Rank() == 0 ? backend->recv(tensors, 1, 0)
                   : backend->send(tensors, 0, 0))
        ->wait();
  }
}

}  // namespace
}  // namespace lockstep::checker_test
