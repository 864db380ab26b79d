// Trains a stack of layers as a pipeline, on the 1F1B schedule. This is the
// code under test, and knows nothing of Lockstep.

#ifndef EXAMPLES_PIPELINE_PIPELINE_H_
#define EXAMPLES_PIPELINE_PIPELINE_H_

#include <cstdint>

#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/nn/modules/container/sequential.h"

namespace example {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// One stage on each rank of the group. After a few forwards to fill the
// pipeline, a stage takes turns with one forward and one backward. Neighbours
// then send to each other at the same time, which NCCL allows only in a batch.
class Stage {
 public:
  // All layers must keep the shape of their input. Every rank must make the
  // call.
  Stage(torch::nn::Sequential layers, Group group);

  // Adds the gradients of the mean squared error to the layers. Returns that
  // loss on the last stage, and an undefined tensor on the others. The number
  // of micro-batches must divide that of the rows.
  at::Tensor Step(const at::Tensor& inputs, const at::Tensor& targets,
                  int64_t micro_batches);

 private:
  // Sends `out` to the neighbour, and receives `in` from it, in one batch.
  // Either may be undefined. It does nothing if there is no such neighbour.
  void Exchange(int neighbour, const at::Tensor& out, const at::Tensor& in);

  torch::nn::Sequential layers_;
  Group group_;
};

}  // namespace example

#endif  // EXAMPLES_PIPELINE_PIPELINE_H_
