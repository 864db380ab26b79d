// Shows each checked call to a CallLog.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CALL_OBSERVER_H_
#define LOCKSTEP_GROUPS_INTERNAL_CALL_OBSERVER_H_

#include <atomic>
#include <cstdint>
#include <string>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

struct ObservedCall {
  Call call;
  std::string group;  // The group's name.
  int64_t bytes = 0;  // Those of its inputs or outputs, whichever are more.
};

ObservedCall ObserveCall(const Request& request, const GroupFacts& group);

// If it is set, it is called with each annotated call before the checker has
// looked at it, and again whenever a CUDA graph replays the call.
inline std::atomic<void (*)(const ObservedCall&)> call_observer = nullptr;

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CALL_OBSERVER_H_
