// The blocking collectives of sharded modules, for every supported LibTorch.
// Tensors must be contiguous. A tensor on a device that the group does not
// support is copied to one that it does.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_
#define LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_

#include <string>

#include "lockstep/parallel/internal/replicas.h"

namespace lockstep::internal::inline parallel {

// Fills `all` with every rank's `own`, in rank order.
void AllGatherFlat(const at::Tensor& all, const at::Tensor& own,
                   const GroupPtr& group);

// Sums `rows` over the ranks. If it has a row for each rank, this is a
// reduce-scatter that returns this rank's row. If it has one row, this is an
// allreduce. May overwrite `rows`.
at::Tensor SumOwnRow(const at::Tensor& rows, const GroupPtr& group);

// Throws c10::Error on all ranks unless all have come to the same `step`, such
// as "the forward of unit 3". Otherwise a backend would mix up the tensors of
// two steps, or abort. `device` is the model's device.
void RequireSameStep(const std::string& step, c10::Device device,
                     const GroupPtr& group);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_COLLECTIVES_H_
