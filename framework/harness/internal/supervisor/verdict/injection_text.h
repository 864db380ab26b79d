// Puts injected faults and holds into words, as pure functions.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_

#include <string>
#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

// "kill rank 1 before call 2 (allreduce)", "rank 0 is late after call 2
// (barrier)"
std::string InjectionText(const FiredInjection& injection,
                          const InjectionPlan& injection_plan);

// The faults that fired and the deaths that were expected, in order.
std::vector<std::string> InjectedFaults(const TestRecord& record);

// A sentence for each fault that never fired, and each death that never came.
std::vector<std::string> UnmetPlans(const TestRecord& record);

// "rank 0 is late after call 2 (barrier) and rank 1 is late at the start", for
// the holds that took place. Empty if none did.
std::string HoldsText(const TestRecord& record);

// Returns the note for a run that replays the schedule of --lockstep_seed.
std::string ReplayText(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_
