#include "lockstep/harness/rank_ending.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/exception_text.h"
#include "lockstep/harness/live_mocks.h"
#include "lockstep/harness/protocol.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/harness/text.h"
#include "lockstep/process/fd.h"
#include "lockstep/process/raw_stack.h"

namespace lockstep::internal {
namespace {

constexpr int kFatalSignals[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL,
                                 SIGSEGV, SIGSYS, SIGTRAP};

// Static, as a crashed rank may have neither heap nor stack to spare.
struct sigaction earlier_actions[NSIG];
char handler_stack[256 * 1024];
RawStack final_stack;
RawStack requested_stack;

std::terminate_handler earlier_terminate = nullptr;
bool rank_is_forked = false;

// The thread that is dealing with a fault, or 0.
std::atomic<pid_t> faulted_thread = 0;

// Gives another thread time to report its fault, which mostly ends the process.
void YieldToFault() {
  const absl::Duration until = Uptime() + absl::Seconds(1);
  while (faulted_thread != 0 && faulted_thread != gettid() &&
         Uptime() < until) {
    poll(nullptr, 0, /*timeout=*/1);
  }
}

// Returns false if another fault came first.
bool ReportFault(int signal) {
  pid_t none = 0;
  YieldToFault();
  if (!faulted_thread.compare_exchange_strong(none, gettid())) return false;
  Tell(kFatalSignal, signal);
  // Walking a stack takes the loader's lock, which may be held for ever.
  const struct sigaction default_action = {};
  struct sigaction alarm_action;
  sigaction(SIGALRM, &default_action, &alarm_action);
  const unsigned alarm_seconds = alarm(1);
  final_stack.Capture();
  alarm(alarm_seconds);
  sigaction(SIGALRM, &alarm_action, nullptr);
  Tell(kFinalStack, 0, {final_stack.text()});
  return true;
}

// Whether the program's handler keeps returning without having mended anything.
bool GoesInCircles(const siginfo_t& info) {
  constexpr int kMaxRepeats = 1000;
  thread_local const void* last_address = nullptr;
  thread_local int repeats = 0;
  repeats = info.si_addr == last_address ? repeats + 1 : 0;
  last_address = info.si_addr;
  return repeats >= kMaxRepeats;
}

// Calls the program's own handler, if any, and returns whether that mended the
// fault. One that gives up restores the default, or never returns.
bool PassOn(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = earlier_actions[signal];
  if (earlier.sa_handler == SIG_DFL) return false;
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else {
    earlier.sa_handler(signal);
  }
  struct sigaction now;
  sigaction(signal, nullptr, &now);
  return now.sa_handler != SIG_DFL && signal != SIGABRT &&
         (earlier.sa_flags & SA_RESETHAND) == 0;
}

void OnFatalSignal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool reported = IsTheRankItself() && ReportFault(signal);
  // A faulting instruction runs again by itself, with its address intact.
  const bool repeats =
      info->si_code > 0 && signal != SIGTRAP && signal != SIGSYS;
  if (!PassOn(signal, info, context) || (repeats && GoesInCircles(*info))) {
    std::signal(signal, SIG_DFL);
    if (!repeats) raise(signal);
  } else if (reported) {
    Tell(kRecovered);
    faulted_thread = 0;
  }
  errno = saved_errno;
}

void OnStackRequest(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (!IsTheRankItself() || info->si_pid != getppid()) return;
  const int saved_errno = errno;
  requested_stack.Capture();
  // Returning would cut a sleep short, and the rank would run on and change
  // its peers' stacks. Blocking first, no SIGTERM slips by before the wait.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  Tell(kRequestedStack, 0, {requested_stack.text()});
  sigsuspend(&before);
  errno = saved_errno;
}

[[noreturn]] void OnTerminate() {
  if (IsTheRankItself() && std::current_exception()) {
    Tell(kLastWords, 0,
         {CutMiddle(absl::StrCat("nothing caught ",
                                 DescribeCurrentException().ToString()),
                    kMaxTextBytes)});
  }
  earlier_terminate();
  std::abort();
}

void OnExit(int status, void* /*unused*/) {
  const bool rank = IsTheRankItself();
  if (rank && faulted_thread != 0) {
    YieldToFault();
  } else if (rank && !HasFinished()) {
    final_stack.Capture();
    Tell(kFinalStack, 0, {final_stack.text()});
  }
  if (!rank_is_forked) return;
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
  const auto end = [status] { _exit(status); };
  if (rank && HasFinished()) VerifyLiveMocksAndEnd(end);
  end();
}

}  // namespace

void WatchRankEnding(bool forked) {
  const stack_t stack{.ss_sp = handler_stack, .ss_size = sizeof(handler_stack)};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  action.sa_sigaction = OnFatalSignal;
  for (const int signal : kFatalSignals) {
    sigaction(signal, nullptr, &earlier_actions[signal]);
    if (earlier_actions[signal].sa_handler == SIG_IGN) continue;
    sigaction(signal, &action, nullptr);
  }
  action.sa_sigaction = OnStackRequest;
  sigaction(kStackRequestSignal, &action, nullptr);

  earlier_terminate = std::set_terminate(OnTerminate);
  rank_is_forked = forked;
  on_exit(OnExit, nullptr);
}

}  // namespace lockstep::internal
