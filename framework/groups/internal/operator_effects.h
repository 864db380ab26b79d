// What an operator of LibTorch does to the elements of each of its arguments.

#ifndef LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_

#include <vector>

#include "ATen/core/dispatch/Dispatcher.h"

namespace lockstep::internal::inline groups {

enum class Effect { kNone, kRead, kWrite };

struct OperatorEffects {
  // One for each argument of the schema. An operator that only makes views or
  // looks at shapes has none, and neither has one that leaves all its work to
  // the operators that it calls.
  std::vector<Effect> arguments;
  // Whether its other arguments pick the elements of the first that it touches,
  // as in index_select().
  bool picks_elements = false;
  // Whether it leaves some of its arguments to the operators that it calls.
  bool calls_others = false;
};

OperatorEffects EffectsOf(const c10::OperatorHandle& op);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_
