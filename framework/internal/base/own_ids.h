// Cached versions of getpid() and gettid(), for code that runs in every
// collective. They stay correct after fork(), but not after a bare clone().

#ifndef LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_
#define LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_

#include <sys/types.h>

namespace lockstep::internal::inline base {

pid_t OwnPid();
pid_t OwnThreadId();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_OWN_IDS_H_
