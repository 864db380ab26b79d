// All of this runs in a signal handler, so it allocates nothing.

#include "lockstep/internal/monitor/stack_request.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/monitor/crash_handler.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline monitor {
namespace {

// A thread that blocks the signal never answers.
constexpr absl::Duration kLongestAnswer = absl::Milliseconds(200);

// The threads take turns with one buffer, as their own stacks may be small.
RawStack requested_stack;
std::atomic_flag buffer_in_use;
std::atomic<int> unanswered = 0;
// The process whose parent has asked. Before that, the signal may be the
// program's own.
std::atomic<pid_t> asked = 0;

void SignalOtherThreads() {
  const Fd folder(open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) char entries[1024];
  for (ssize_t size;
       (size = getdents64(folder.get(), entries, sizeof(entries))) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
      at += entry->d_reclen;
      if (int thread = 0; absl::SimpleAtoi(entry->d_name, &thread) &&
                          thread != gettid() &&
                          tgkill(getpid(), thread, kStackRequestSignal) == 0) {
        ++unanswered;
      }
    }
  }
}

void AnswerOtherThread(const ParentLink& link) {
  while (buffer_in_use.test_and_set()) poll(nullptr, 0, /*timeout=*/1);
  requested_stack.Capture();
  link.SendThreadStack(gettid(), requested_stack.text());
  buffer_in_use.clear();
  --unanswered;
}

void AnswerParent(const ParentLink& link) {
  asked = getpid();
  requested_stack.Capture();
  // Returning would cut a sleep short, and the child would run on and change
  // its peers' stacks. All signals are blocked first, so that no SIGTERM is
  // missed before the wait begins.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  link.SendRequestedStack(requested_stack.text());
  SignalOtherThreads();
  const absl::Duration end = Uptime() + kLongestAnswer;
  while (unanswered > 0 && Uptime() < end) poll(nullptr, 0, /*timeout=*/1);
  link.SendThreadStack(0, "");
  sigsuspend(&before);
}

}  // namespace

void AnswerStackRequest(const ParentLink& link, pid_t sender) {
  if (sender == getppid()) {
    AnswerParent(link);
  } else if (sender == getpid() && sender == asked) {
    AnswerOtherThread(link);
  }
}

}  // namespace lockstep::internal::inline monitor
