// getpid() and gettid() without a system call, for what runs in every
// collective. Right after any fork(), but not after a bare clone().

#ifndef LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_
#define LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_

#include <sys/types.h>

namespace lockstep::internal::inline base {

pid_t OwnPid();
pid_t OwnThreadId();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_
