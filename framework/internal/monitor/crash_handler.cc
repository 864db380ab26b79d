#include "lockstep/internal/monitor/crash_handler.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/stack_request.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "lockstep/internal/stacks/raw_stack.h"
#include "lockstep/internal/stacks/sanitizer_hooks.h"

namespace lockstep::internal::inline monitor {
namespace {

constexpr int kFatalSignals[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL,
                                 SIGSEGV, SIGSYS, SIGTRAP};

// These are static, because a crashed process may have neither heap nor stack
// to spare.
struct sigaction earlier_actions[NSIG];
char handler_stack[256 * 1024];
RawStack final_stack;

std::terminate_handler earlier_terminate = nullptr;
const ParentLink* parent_link = nullptr;
CrashHooks* crash_hooks = nullptr;
pid_t watched_pid = 0;
bool is_forked = false;

bool IsWatched() { return getpid() == watched_pid; }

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
  crash_hooks->BeforeCrashReport();
  parent_link->SendFatalSignal(signal);
  // Walking a stack takes the loader's lock, which may be held for ever.
  const struct sigaction default_action = {};
  struct sigaction alarm_action;
  sigaction(SIGALRM, &default_action, &alarm_action);
  const unsigned alarm_seconds = alarm(1);
  final_stack.Capture();
  alarm(alarm_seconds);
  sigaction(SIGALRM, &alarm_action, nullptr);
  crash_hooks->BeforeCrashReport();
  parent_link->SendFinalStack(final_stack.text());
  return true;
}

// Returns whether the program's own handler keeps returning without having
// repaired the fault.
bool KeepsRecurring(const siginfo_t& info) {
  constexpr int kMaxRepeats = 1000;
  thread_local const void* last_address = nullptr;
  thread_local int repeats = 0;
  repeats = info.si_addr == last_address ? repeats + 1 : 0;
  last_address = info.si_addr;
  return repeats >= kMaxRepeats;
}

// Calls the program's own handler, if any, and returns whether it repaired the
// fault. A handler that gives up restores the default action, or never returns.
bool CallEarlierHandler(int signal, siginfo_t* info, void* context) {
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
  const bool reported = IsWatched() && ReportFault(signal);
  // A faulting instruction runs again by itself, with its address intact.
  const bool repeats =
      info->si_code > 0 && signal != SIGTRAP && signal != SIGSYS;
  if (!CallEarlierHandler(signal, info, context) ||
      (repeats && KeepsRecurring(*info))) {
    std::signal(signal, SIG_DFL);
    if (!repeats) raise(signal);
  } else if (reported) {
    parent_link->SendRecovered();
    faulted_thread = 0;
  }
  errno = saved_errno;
}

void OnStackRequest(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (!IsWatched()) return;
  const int saved_errno = errno;
  AnswerStackRequest(*parent_link, info->si_pid);
  errno = saved_errno;
}

[[noreturn]] void OnTerminate() {
  if (IsWatched() && std::current_exception()) {
    parent_link->SendTerminated(CutMiddle(
        absl::StrCat("nothing caught ", DescribeCurrentException().ToString()),
        kMaxTextBytes));
  }
  earlier_terminate();
  std::abort();
}

void OnExit(int status, void* /*unused*/) {
  const bool watched = IsWatched();
  if (watched && faulted_thread != 0) {
    YieldToFault();
  } else if (watched && !crash_hooks->Finished()) {
    final_stack.Capture();
    crash_hooks->BeforeCrashReport();
    parent_link->SendFinalStack(final_stack.text());
  }
  if (!is_forked) return;
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
  const auto end = [status] {
    SaveCoverage();
    _exit(status);
  };
  if (watched && crash_hooks->Finished()) crash_hooks->ExitForked(end);
  end();
}

}  // namespace

void InstallCrashHandler(const ParentLink& link, CrashHooks& hooks,
                         bool forked) {
  parent_link = &link;
  crash_hooks = &hooks;
  watched_pid = getpid();
  is_forked = forked;
  faulted_thread = 0;
  const stack_t stack{.ss_sp = handler_stack, .ss_size = sizeof(handler_stack)};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  action.sa_sigaction = OnFatalSignal;
  for (const int signal : kFatalSignals) {
    struct sigaction earlier;
    sigaction(signal, nullptr, &earlier);
    // A fork of a watched process has our handlers already.
    if (earlier.sa_sigaction == OnFatalSignal) continue;
    earlier_actions[signal] = earlier;
    if (earlier.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
  }
  action.sa_sigaction = OnStackRequest;
  sigaction(kStackRequestSignal, &action, nullptr);

  if (std::get_terminate() != OnTerminate) {
    earlier_terminate = std::set_terminate(OnTerminate);
  }
  on_exit(OnExit, nullptr);
}

}  // namespace lockstep::internal::inline monitor
