// Describes injected faults and delays, as pure functions.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

// Returns a text such as "kill rank 1 before call 2 (allreduce)" or "rank 0 is
// late after call 2 (barrier)".
std::string InjectionText(const FiredInjection& injection,
                          const InjectionPlan& injection_plan);

// Returns a line for each fault that fired, and each expected death that
// happened.
std::vector<std::string> InjectedFaults(const TestRecord& record);

std::string NeverFiredText(const PlannedFault& fault, std::string_view reason);

// Returns a sentence for each fault that never fired, and each expected death
// that never happened.
std::vector<std::string> UnmetPlans(const TestRecord& record);

// Describes the injected delays that took place, as in "rank 0 is late after
// call 2 (barrier) and rank 1 is late at the start". Returns an empty string if
// none did.
std::string HoldsText(const std::vector<const TestRecord*>& phases);

// Returns how many different delays of the schedule took place.
size_t HoldsReached(const std::vector<const TestRecord*>& phases);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_INJECTION_TEXT_H_
