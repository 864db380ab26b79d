// Looks at the arguments of each operator of LibTorch, on every thread, and
// reports one that reads an output in flight or writes any buffer in flight.

#ifndef LOCKSTEP_GROUPS_INTERNAL_OPERATOR_WATCH_H_
#define LOCKSTEP_GROUPS_INTERNAL_OPERATOR_WATCH_H_

namespace lockstep::internal::inline groups {

// Operators are watched while any OperatorWatch exists, through a global
// RecordFunction callback. That slows small operators down, so a call keeps a
// watch only while its buffers are in flight.
class OperatorWatch {
 public:
  OperatorWatch();
  OperatorWatch(const OperatorWatch&) = delete;
  ~OperatorWatch();
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_OPERATOR_WATCH_H_
