// What an operator of LibTorch does to the elements of each of its arguments.

#ifndef LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_

#include <vector>

#include "ATen/core/dispatch/Dispatcher.h"

namespace lockstep::internal::inline groups {

enum class Effect { kNone, kRead, kWrite };

struct OperatorEffects {
  // The effect on each argument in the schema. The list is empty for an
  // operator that only makes views or reads shapes, and for one that leaves all
  // its work to the operators that it calls.
  std::vector<Effect> arguments;
  // Whether the operator touches only those elements of its first argument that
  // the other arguments select, as index_select() does.
  bool picks_elements = false;
  // Whether it leaves some of its arguments to the operators that it calls.
  bool calls_others = false;
};

OperatorEffects EffectsOf(const c10::OperatorHandle& op);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_OPERATOR_EFFECTS_H_
