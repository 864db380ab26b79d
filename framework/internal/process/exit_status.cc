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
  if (signal_ == 0) return absl::StrCat("exited with status ", code_);
  const char* name = sigabbrev_np(signal_);
  if (name == nullptr) return absl::StrCat("died of signal ", signal_);
  return absl::StrCat("died of SIG", name, " (", sigdescr_np(signal_), ")");
}

}  // namespace lockstep::internal::inline process
