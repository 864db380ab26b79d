#include "lockstep/harness/internal/rank/debugger.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <optional>

#include "absl/strings/str_format.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline rank {
namespace {

volatile std::sig_atomic_t continued = 0;

}  // namespace

void AwaitDebugger(int rank) {
  // By default, the Yama security module lets only a process's ancestors
  // attach.
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  struct sigaction action = {};
  struct sigaction before;
  action.sa_handler = [](int /*signal*/) { continued = 1; };
  sigaction(SIGCONT, &action, &before);
  absl::PrintF(
      "Rank %1$d is paused for a debugger. In another terminal:\n"
      "  gdb -p %2$d      and there set breakpoints, and continue\n"
      "  kill -CONT %2$d  to go on without one\n",
      rank, getpid());
  // We must poll, because nothing tells a process that a debugger has attached.
  while (continued == 0 && !IsTraced(getpid()))
    poll(nullptr, 0, /*timeout=*/20);
  sigaction(SIGCONT, &before, nullptr);
}

}  // namespace lockstep::internal::inline rank
