// Makes the ranks' copies of a module equal. Every rank of the group must make
// these calls, except DeviceFor().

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

// Returns `device` if the group supports its type, or else one that it
// supports.
c10::Device DeviceFor(const GroupPtr& group, c10::Device device);

// Returns each rank's `text`, in rank order. It is sent as a tensor on
// DeviceFor(group, device).
std::vector<std::string> GatherText(const std::string& text, c10::Device device,
                                    const GroupPtr& group);

// Throws c10::Error on all ranks if their `settings` differ, or if a parameter
// or buffer differs in anything but its values. The error names the first
// difference.
void RequireSameStructure(const torch::nn::Module& module,
                          const std::string& settings, const GroupPtr& group);
void RequireSameStructure(const NamedTensors& parameters,
                          const NamedTensors& buffers,
                          const std::string& settings, const GroupPtr& group);

// Broadcasts rank 0's values into `tensors`, without autograd noticing.
void TakeFromFirstRank(const std::vector<at::Tensor>& tensors,
                       const GroupPtr& group);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_REPLICAS_H_
