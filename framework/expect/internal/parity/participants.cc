#include "lockstep/expect/internal/parity/participants.h"

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/group.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/rank.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "torch/csrc/jit/serialization/pickle.h"

namespace lockstep::internal::inline expect {
namespace {

at::Tensor MovedTo(c10::Device device, const at::Tensor& tensor) {
  return tensor.detach()
      .to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
      .set_requires_grad(tensor.requires_grad());
}

std::string Pack(const ModelState& tensors) {
  c10::Dict<std::string, at::Tensor> dict;
  for (const auto& [name, tensor] : tensors) dict.insert(name, tensor);
  const std::vector<char> bytes = torch::jit::pickle_save(dict);
  return {bytes.begin(), bytes.end()};
}

ModelState Unpack(const std::string& bytes) {
  return TensorsOfDict(torch::jit::pickle_load({bytes.begin(), bytes.end()}));
}

}  // namespace

bool Participants::is_leader() const { return Rank() == ranks_[0]; }

void Participants::Meet() const { Exchange(call_, ranks_, ""); }

std::vector<ModelState> Participants::Gather(const ModelState& tensors) const {
  std::vector<ModelState> all;
  for (const std::string& bytes :
       Exchange(call_, ranks_, Pack(tensors), is_leader()))
    all.push_back(Unpack(bytes));
  return all;
}

ModelState Participants::Broadcast(const ModelState& tensors) const {
  return Unpack(Exchange(call_, ranks_, is_leader() ? Pack(tensors) : "")[0]);
}

Batch Participants::Broadcast(const Batch& batch) const {
  ModelState tensors;
  for (size_t i = 0; is_leader() && i < batch.size(); ++i) {
    const std::string key = std::to_string(i);
    tensors["on gpu " + key] =
        at::scalar_tensor(batch[i].defined() && !batch[i].is_cpu());
    if (batch[i].defined()) tensors[key] = MovedTo(c10::kCPU, batch[i]);
  }
  tensors = Broadcast(tensors);
  if (is_leader()) return batch;
  Batch leaders;
  for (size_t i = 0; tensors.contains(absl::StrCat("on gpu ", i)); ++i) {
    const at::Tensor& tensor = tensors[std::to_string(i)];
    const bool has_own = i < batch.size() && batch[i].defined();
    leaders.push_back(
        tensors.at(absl::StrCat("on gpu ", i)).item<bool>()
            ? MovedTo(has_own ? batch[i].device() : Device(), tensor)
            : tensor);
  }
  return leaders;
}

CheckResult Participants::FirstFinding(const CheckResult& finding) const {
  for (const std::string& bytes : Exchange(call_, ranks_, ToBytes(finding))) {
    if (CheckResult found = FromBytes<CheckResult>(bytes).value()) return found;
  }
  return std::nullopt;
}

CheckResult Participants::OnLeader(
    absl::FunctionRef<CheckResult()> work) const {
  if (!is_leader()) return FirstFinding(std::nullopt);
  const RandomState random;
  const CheckResult finding = work();
  random.Restore();
  return FirstFinding(finding);
}

}  // namespace lockstep::internal::inline expect
