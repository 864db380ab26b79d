// What a sharded unit is doing, and what it may do next.
//
//               ┌─ kForward ──┐    Each action begins in kIdle and returns
//   kIdle ──────┼─ kBackward ─┼──> there, also by an exception. Only a backward
//               └─ kSummoned ─┘    may follow another at once.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_UNIT_STATE_H_
#define LOCKSTEP_PARALLEL_INTERNAL_UNIT_STATE_H_

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::internal::inline parallel {

// In every state but kIdle, the unit's parameters are whole.
enum class UnitState { kIdle, kForward, kBackward, kSummoned };

// Returns the error message if `unit`, in `state`, cannot begin `action`, which
// leads to the state `next`. Returns nothing if it can.
std::optional<std::string> WhyNotAllowed(std::string_view action,
                                         std::string_view unit, UnitState state,
                                         UnitState next);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_STATE_H_
