// No table of NCCL's defects has been recorded, so only plain calls are tried.

#include "suites/backend/backend_suite.h"

namespace lockstep::backend_suite {
namespace {

Outcome ExpectOfNccl(const Trial& trial, int /*ranks*/) {
  // ProcessGroupNCCL lacks the first two, and older releases the third.
  const bool common = trial.op != Op::kAllGatherCoalesced &&
                      trial.op != Op::kSendRecvAnySource &&
                      trial.op != Op::kGatherSingle;
  const bool plain =
      trial.dtype == at::kFloat && trial.reduce == c10d::ReduceOp::SUM &&
      trial.input == Layout::kContiguous && trial.output == Layout::kContiguous;
  return common && plain ? Outcome::kRight : Outcome::kUntried;
}

}  // namespace
}  // namespace lockstep::backend_suite

LOCKSTEP_BACKEND_SUITE(Nccl, {.world = lockstep::World(1, 2)
                                           .Backends(lockstep::Backend::kNccl)
                                           .ReuseRanks(),
                              .expect = lockstep::backend_suite::ExpectOfNccl});
