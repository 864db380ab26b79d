#include "lockstep/harness/internal/supervisor/processes/interruption.h"

#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"

namespace lockstep::internal::inline processes {
namespace {

constexpr absl::Duration kTimeToEndRanks = absl::Milliseconds(1500);
constexpr absl::Duration kTimeToReport = absl::Seconds(10);

pid_t watched_pid = 0;
int event_fd = -1;
bool has_timer = false;
timer_t kill_timer;

std::atomic<int> caught = 0;
std::atomic<bool> deferred = false;
std::atomic<bool> ranks_alive = false;
std::atomic<const testing::TestInfo*> last_started = nullptr;

void SetKillTimer() {
  const itimerspec setting{.it_value = absl::ToTimespec(
                               ranks_alive ? kTimeToEndRanks : kTimeToReport)};
  if (has_timer) timer_settime(kill_timer, 0, &setting, nullptr);
}

[[noreturn]] void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, signal);
  pthread_sigmask(SIG_UNBLOCK, &one, nullptr);
  raise(signal);
  // The first process of a container survives the signal.
  _exit(128 + signal);
}

void ReportSoFar() {
  const testing::UnitTest& unit = *testing::UnitTest::GetInstance();
  CancelTestsAfter(last_started);
  if (unit.current_test_info() != nullptr)
    StopClockOf(*unit.current_test_info());
  for (testing::TestEventListener* listener :
       std::views::reverse(Listeners())) {
    if (unit.current_test_info() != nullptr)
      listener->OnTestEnd(*unit.current_test_info());
    listener->OnTestIterationEnd(unit, 0);
  }
  std::fflush(nullptr);
}

// The interrupted code, such as a plain test, may hold any lock. So a child
// process writes the report, and gets one second for it.
void ReportFromAFork() {
  const pid_t child = _Fork();
  if (child == 0) {
    std::signal(SIGALRM, SIG_DFL);
    alarm(1);
    UseDefaultReporters();
    AddResult(testing::TestPartResult::kNonFatalFailure, nullptr, -1,
              "[lockstep] error: " + InterruptionText());
    ReportSoFar();
    _exit(0);
  }
  if (child > 0) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
}

void OnSignal(int signal) {
  if (getpid() != watched_pid) DieOf(signal);
  const int saved_errno = errno;
  // Some programs send a signal twice: to the process, and to its group.
  if (int none = 0; caught.compare_exchange_strong(none, signal)) {
    SetKillTimer();
    if (!deferred) {
      ReportFromAFork();
      DieOf(signal);
    }
    eventfd_write(event_fd, 1);
  }
  errno = saved_errno;
}

void HandleIfDefault(int signal, void (*handler)(int)) {
  struct sigaction action;
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL)
    return;
  action = {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

}  // namespace

void WatchForInterruption() {
  if (watched_pid == getpid()) return;
  watched_pid = getpid();
  event_fd = eventfd(0, EFD_CLOEXEC);
  sigevent kill{};
  kill.sigev_notify = SIGEV_SIGNAL;
  kill.sigev_signo = SIGKILL;
  has_timer = timer_create(CLOCK_MONOTONIC, &kill, &kill_timer) == 0;
  HandleIfDefault(SIGINT, OnSignal);
  HandleIfDefault(SIGTERM, OnSignal);
  // With this handler, a log that reaches the file size limit is only a write
  // error.
  HandleIfDefault(SIGXFSZ, [](int signal) {
    if (!deferred || getpid() != watched_pid) DieOf(signal);
  });
}

void NoteTestStart(const testing::TestInfo* test) { last_started = test; }

DeferInterruption::DeferInterruption() { deferred = true; }
DeferInterruption::~DeferInterruption() { deferred = false; }

bool Interrupted() { return caught != 0; }
int InterruptingSignal() { return caught; }
int InterruptionFd() { return event_fd; }

std::string InterruptionText() {
  return absl::StrCat("the run was interrupted by SIG", sigabbrev_np(caught));
}

void NoteRanksAlive(bool alive) {
  ranks_alive = alive;
  if (Interrupted()) SetKillTimer();
}

void EndInterruptedRun() {
  ReportSoFar();
  DieOf(caught);
}

}  // namespace lockstep::internal::inline processes
