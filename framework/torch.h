// The harness, with process groups, tensor matchers and checks across ranks.
// This header does not include torch/torch.h, which is slow to compile.
//
//   DIST_TEST(AllReduce, SumsOverRanks, lockstep::World(2)) {
//     std::vector<at::Tensor> values = {at::full({4}, lockstep::Rank() + 1.0)};
//     lockstep::Group()->allreduce(values)->wait();
//     EXPECT_THAT(values[0], lockstep::TensorNear(at::full({4}, 3.0)));
//   }

#ifndef LOCKSTEP_TORCH_H_
#define LOCKSTEP_TORCH_H_

// IWYU pragma: begin_exports
// This comes first, because it explains an unsupported compiler, on which the
// others would only fail.
#include "lockstep/lockstep.h"
// The rest needs LibTorch.
#include "lockstep/expect/call_log.h"
#include "lockstep/expect/edge_cases.h"
#include "lockstep/expect/gather_values.h"
#include "lockstep/expect/group.h"
#include "lockstep/expect/mesh.h"
#include "lockstep/expect/output_parity.h"
#include "lockstep/expect/parity.h"
#include "lockstep/expect/partition.h"
#include "lockstep/expect/rank_values.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/expect/tensor_matchers.h"
#include "lockstep/groups/checked.h"
#include "lockstep/groups/nccl_on_cpu.h"
// IWYU pragma: end_exports

#endif  // LOCKSTEP_TORCH_H_
