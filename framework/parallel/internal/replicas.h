// Makes the ranks' copies of a module equal. Every rank must make these calls.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_REPLICAS_H_
#define LOCKSTEP_PARALLEL_INTERNAL_REPLICAS_H_

#include <string>
#include <utility>
#include <vector>

#include "c10/core/Device.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep::internal::inline parallel {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// `device` if the group serves its type, or else one that it does.
c10::Device DeviceFor(const GroupPtr& group, c10::Device device);

// Each rank's `text`, in rank order. It travels by way of `device`.
std::vector<std::string> GatherText(const std::string& text, c10::Device device,
                                    const GroupPtr& group);

// Throws c10::Error on all ranks, and names the first parameter or buffer in
// which they differ by more than its values, or the `settings` if those do.
void RequireSameStructure(const torch::nn::Module& module,
                          const std::string& settings, const GroupPtr& group);
void RequireSameStructure(const NamedTensors& parameters,
                          const NamedTensors& buffers,
                          const std::string& settings, const GroupPtr& group);

// Gives `tensors` the values of rank 0, unseen by autograd.
void TakeFromFirstRank(const std::vector<at::Tensor>& tensors,
                       const GroupPtr& group);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_REPLICAS_H_
