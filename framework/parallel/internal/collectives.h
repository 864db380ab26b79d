// The blocking collectives of sharded modules, on every supported LibTorch.
// Tensors are contiguous. One on a device that the group does not serve travels
// by way of one that it does.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_
#define LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_

#include <string>

#include "lockstep/parallel/internal/replicas.h"

namespace lockstep::internal::inline parallel {

// `all` gets the ranks' `own`, one after another.
void AllGatherFlat(const at::Tensor& all, const at::Tensor& own,
                   const GroupPtr& group);

// The sum over the ranks of their `rows`: of this rank's row, or of the only
// one. May overwrite `rows`.
at::Tensor SumOwnRow(const at::Tensor& rows, const GroupPtr& group);

// Throws c10::Error on all ranks unless all have come to the same `step`, such
// as "the forward of unit 3". Backends would mix up the tensors of two steps,
// or abort. `device` is the model's.
void RequireSameStep(const std::string& step, c10::Device device,
                     const GroupPtr& group);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_
