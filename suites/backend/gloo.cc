// What Gloo refuses, and its known defects.

#include "lockstep/groups/internal/torch_version.h"
#include "suites/backend/backend_suite.h"

namespace lockstep::backend_suite {
namespace {

using Reduce = c10d::ReduceOp;
using enum Layout;

bool RefusesTypes(const Trial& trial) {
  if (trial.op >= Op::kSendRecv) return false;
  if (trial.op == Op::kAllToAll && !LOCKSTEP_TORCH_AT_LEAST(2, 14)) return true;
  if (trial.op == Op::kGatherSingle || trial.dtype == at::kShort) return true;
  if (at::isComplexType(trial.dtype)) {
    return Reduces(trial.op) ? trial.reduce > Reduce::AVG
                             : trial.op != Op::kBroadcast;
  }
  return at::isFloatingType(trial.dtype) ? trial.reduce >= Reduce::BAND
                                         : trial.reduce == Reduce::AVG;
}

// Whether `op` rejects an input that is not contiguous.
bool WantsContiguousInput(Op op) { return op >= Op::kAllToAllSingle; }

// Known defect: these calls treat a tensor's memory as if it were contiguous.
bool IgnoresLayout(const Trial& trial, int ranks) {
  const auto either = [&](Layout layout) {
    return trial.input == layout || trial.output == layout;
  };
  const bool mixed = ranks > 1 && either(kMixed);
  const bool crossed = either(kTransposed) && trial.input != trial.output;
  switch (trial.op) {
    case Op::kBroadcast:
    case Op::kAllReduce:
    case Op::kReduce:
      return ranks > 1 && (mixed || either(kGapped));
    case Op::kScatter:
      // The root is the last rank, and its local copy can go wrong too.
      return crossed || either(kGapped) ||
             (mixed && (trial.output == kMixed || ranks % 2 == 0));
    case Op::kReduceScatter:
      return ranks > 1 && (mixed || crossed || trial.output == kGapped);
    case Op::kReduceScatterSingle:
    case Op::kReduceScatterSingleCoalesced:
      return mixed && trial.input == kMixed;
    case Op::kAllToAllSingle:
    case Op::kAllToAllUneven:
      return mixed || either(kTransposed) || either(kGapped);
    default:
      return false;
  }
}

// Known defect: true + true gives the byte 2, which is not a valid bool.
bool AddsBoolsAsBytes(const Trial& trial, int ranks) {
  return trial.dtype == at::kBool && trial.reduce == Reduce::SUM && ranks > 1 &&
         trial.input != kEmpty &&
         (trial.op == Op::kAllReduce || trial.op == Op::kReduce ||
          trial.op == Op::kReduceScatter);
}

}  // namespace

Outcome ExpectOfGloo(const Trial& trial, int ranks) {
  // Known defect: a receive from any rank of no elements never completes.
  if (trial.op == Op::kSendRecvAnySource && trial.input == kEmpty) {
    return Outcome::kUntried;
  }
  if (WantsContiguousInput(trial.op)) {
    // The even ranks would wait for those that refuse.
    if (trial.input == kMixed && ranks > 1) return Outcome::kUntried;
    if (trial.input == kTransposed || trial.input == kGapped) {
      return Outcome::kRefused;
    }
  }
  if (RefusesTypes(trial)) return Outcome::kRefused;
  return IgnoresLayout(trial, ranks) || AddsBoolsAsBytes(trial, ranks)
             ? Outcome::kWrong
             : Outcome::kRight;
}

}  // namespace lockstep::backend_suite
