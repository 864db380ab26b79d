// Sends the stacks of a child's threads when its parent asks for them.

#ifndef LOCKSTEP_INTERNAL_MONITOR_STACK_REQUEST_H_
#define LOCKSTEP_INTERNAL_MONITOR_STACK_REQUEST_H_

#include <sys/types.h>

#include "lockstep/internal/monitor/parent_link.h"

namespace lockstep::internal::inline monitor {

// Call it in the handler of kStackRequestSignal, with the process that sent the
// signal. The thread that gets the parent's signal passes it on to all others.
void AnswerStackRequest(const ParentLink& link, pid_t sender);

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_STACK_REQUEST_H_
