#include "lockstep/parallel/internal/replicas.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "lockstep/parallel/gather.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "torch/csrc/distributed/c10d/comm.hpp"
#include "torch/nn/module.h"

namespace lockstep::internal::inline parallel {
namespace {

constexpr size_t kBroadcastBytes = size_t{250} << 20;

// Returns a line for the settings and for each tensor: its name, a tab, and the
// properties that must be equal on all ranks.
std::string Describe(const NamedTensors& parameters,
                     const NamedTensors& buffers, const std::string& settings) {
  std::string text = c10::str("the options\t", settings, "\n");
  std::map<const void*, std::string> first_names;
  const auto add = [&](const char* kind, const auto& tensors) {
    for (const auto& [key, tensor] : tensors) {
      const std::string name =
          c10::str(kind, " \"", absl::Utf8SafeCEscape(key), "\"");
      const auto [first, is_new] =
          first_names.try_emplace(tensor.unsafeGetTensorImpl(), name);
      text += c10::str(name, "\t", tensor.scalar_type(), tensor.sizes(),
                       tensor.is_contiguous()
                           ? ""
                           : c10::str(" with strides ", tensor.strides()),
                       tensor.requires_grad() ? " (trained)" : " (not trained)",
                       is_new ? "" : " and tied to " + first->second, "\n");
    }
  };
  add("parameter", parameters);
  add("buffer", buffers);
  return text;
}

using Entry = std::pair<std::string_view, std::string_view>;

std::vector<Entry> EntriesOf(std::string_view description) {
  std::vector<Entry> entries;
  for (const std::string_view line :
       absl::StrSplit(description, '\n', absl::SkipEmpty())) {
    entries.emplace_back(absl::StrSplit(line, '\t'));
  }
  return entries;
}

// Explains the first difference between two descriptions, which must differ.
// `first` is that of rank 0, and `other` that of `rank`.
std::string Difference(std::string_view first, std::string_view other,
                       size_t rank) {
  const std::vector<Entry> ours = EntriesOf(first);
  const std::vector<Entry> theirs = EntriesOf(other);
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  const auto lacks = [](const std::vector<Entry>& entries, const Entry& entry) {
    return std::ranges::count(entries, entry.first, &Entry::first) == 0;
  };
  if (our != ours.end() && lacks(theirs, *our)) {
    return c10::str("rank ", rank, " lacks ", our->first, ", which rank 0 has");
  }
  if (lacks(ours, *their)) {
    return c10::str("rank ", rank, " has ", their->first,
                    ", which rank 0 lacks");
  }
  if (our->first != their->first) {
    return c10::str("rank 0 registers ", our->first, " before ", their->first,
                    ", and rank ", rank, " after it");
  }
  return c10::str("for ", our->first, ", rank 0 has ", our->second,
                  " and rank ", rank, " has ", their->second);
}

}  // namespace

c10::Device DeviceFor(const GroupPtr& group, c10::Device device) {
  const std::vector<c10::Device> served = group->getDeviceTypes();
  if (served.empty() ||
      std::ranges::count(served, device.type(), &c10::Device::type) > 0)
    return device;
  return group->getBoundDeviceId().value_or(served.front());
}

std::vector<std::string> GatherText(const std::string& text, c10::Device device,
                                    const GroupPtr& group) {
  const at::Tensor bytes = TensorOfBytes(text);
  std::vector<std::string> texts;
  for (const at::Tensor& each : GatherTensor(bytes.to(DeviceFor(group, device)),
                                             Backprop::kNone, group)) {
    texts.emplace_back(BytesOf(each.cpu()));
  }
  return texts;
}

void RequireSameStructure(const torch::nn::Module& module,
                          const std::string& settings, const GroupPtr& group) {
  RequireSameStructure(module.named_parameters().pairs(),
                       module.named_buffers().pairs(), settings, group);
}

void RequireSameStructure(const NamedTensors& parameters,
                          const NamedTensors& buffers,
                          const std::string& settings, const GroupPtr& group) {
  const std::vector<std::string> all =
      GatherText(Describe(parameters, buffers, settings),
                 parameters.empty() ? c10::Device(c10::kCPU)
                                    : parameters[0].second.device(),
                 group);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    TORCH_CHECK(all[rank] == all[0], "the ranks have different models: ",
                Difference(all[0], all[rank], rank));
  }
}

void TakeFromFirstRank(const std::vector<at::Tensor>& tensors,
                       const GroupPtr& group) {
  std::vector<at::Tensor> data;
  for (const at::Tensor& tensor : tensors) {
    // variable_data() has its own version counter, so the write does not
    // invalidate a graph that has saved a buffer.
    if (tensor.numel() > 0) data.push_back(tensor.variable_data());
  }
  if (data.empty()) return;
  std::vector<at::Tensor> staged = data;
  for (at::Tensor& tensor : staged)
    tensor = tensor.to(DeviceFor(group, tensor.device()));
  c10d::broadcast_coalesced(group, staged, kBroadcastBytes);
  for (size_t i = 0; i < data.size(); ++i) {
    if (!staged[i].is_same(data[i])) data[i].copy_(staged[i]);
  }
}

}  // namespace lockstep::internal::inline parallel
