#include "lockstep/internal/process/exit_status.h"

#include <sys/wait.h>

#include <cstring>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline process {

ExitStatus ExitStatus::FromWaitStatus(int status) {
  return WIFSIGNALED(status) ? Killed(WTERMSIG(status))
                             : Exited(WEXITSTATUS(status));
}

std::string ExitStatus::ToString() const {
  if (signal == 0) return absl::StrCat("exited with status ", code);
  const char* name = sigabbrev_np(signal);
  if (name == nullptr) return absl::StrCat("died of signal ", signal);
  return absl::StrCat("died of SIG", name, " (", sigdescr_np(signal), ")");
}

}  // namespace lockstep::internal::inline process
