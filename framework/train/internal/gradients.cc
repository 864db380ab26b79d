#include "lockstep/train/internal/gradients.h"

#include <algorithm>

#include "lockstep/train/internal/evaluation.h"

namespace lockstep::internal::inline train {
namespace {

at::Tensor LossOf(TrainableModule& model, const Batch& batch) {
  const at::Tensor loss = model.TrainingStep(batch);
  TORCH_CHECK(loss.defined() && loss.numel() == 1 && loss.requires_grad(),
              "TrainingStep() of ", model.name(),
              " must return one number that depends on its parameters");
  return loss.squeeze();
}

void CopyValues(const std::vector<at::Tensor>& from,
                const std::vector<at::Tensor>& to) {
  for (size_t i = 0; i < from.size(); ++i)
    to[i].detach().copy_(from[i].detach());
}

}  // namespace

Gradients::Gradients(const Task& task, const std::vector<c10::Device>& devices,
                     const TrainingRun& run)
    : task_(task), run_(run) {
  if (run.group) ddp_.emplace(task.model.ptr(), run.group, task.options.ddp);
  for (size_t i = 1; i < devices.size(); ++i) {
    replicas_.push_back(
        {Decode<Portable<TrainableModule>>(DeepCopy(Encode(task.model))),
         devices[i]});
    replicas_.back().model->to(devices[i]);
  }
}

at::Tensor Gradients::Compute(const Sampler& sampler, int64_t batch) {
  std::vector<int64_t> rows = sampler.Rows(batch);
  // Weigh each row so that the mean over the ranks is the mean over the rows.
  double share_of_row = DataRanks(run_) / static_cast<double>(rows.size());
  if (std::vector<int64_t> own = sampler.Rows(batch, DataRank(run_));
      !own.empty()) {
    rows = std::move(own);
  } else {
    // This rank has no rows, but its peers wait for its backward. So it runs
    // the whole batch with a weight of zero.
    share_of_row = 0;
  }

  const size_t per_device =
      (rows.size() + replicas_.size()) / (replicas_.size() + 1);
  at::Tensor loss;
  const auto forward = [&] {
    std::vector<at::Tensor> terms;
    loss = at::zeros({}, at::device(run_.device).dtype(at::kDouble));
    for (size_t i = 1; i * per_device < rows.size(); ++i) {
      const auto part =
          absl::MakeConstSpan(rows).subspan(i * per_device, per_device);
      loss +=
          RunReplica(replicas_[i - 1], part,
                     share_of_row * static_cast<double>(part.size()), terms);
    }
    at::Tensor objective =
        LossOf(*run_.model,
               BatchOf(task_.data, {rows.data(), per_device}, run_.device)) *
        (share_of_row * static_cast<double>(per_device));
    loss += objective.detach();
    for (const at::Tensor& term : terms) objective = objective + term;
    return objective;
  };
  (ddp_ ? ddp_->Run(forward) : forward()).backward();
  return Sum(loss, run_) / DataRanks(run_);
}

at::Tensor Gradients::RunReplica(const Replica& replica,
                                 absl::Span<const int64_t> rows, double share,
                                 std::vector<at::Tensor>& terms) const {
  const std::vector<at::Tensor> originals = run_.model->parameters();
  const std::vector<at::Tensor> copies = replica.model->parameters();
  const auto layers = run_.model->modules();
  const auto copied_layers = replica.model->modules();
  TORCH_CHECK(
      originals.size() == copies.size() &&
          layers.size() == copied_layers.size() &&
          run_.model->buffers().size() == replica.model->buffers().size(),
      "ddp2: a layer, parameter or buffer of ", run_.model->name(),
      " was added or removed during the fit, which its copies on the other "
      "devices cannot follow");
  CopyValues(originals, copies);
  CopyValues(run_.model->buffers(), replica.model->buffers());
  for (size_t i = 0; i < copies.size(); ++i)
    copies[i].set_requires_grad(originals[i].requires_grad());
  // Parents come first, and their train() also sets their children.
  for (size_t i = 0; i < layers.size(); ++i)
    copied_layers[i]->train(layers[i]->is_training());
  const at::Tensor loss =
      LossOf(*replica.model, BatchOf(task_.data, rows, replica.device)) * share;
  loss.backward();
  for (size_t i = 0; i < copies.size(); ++i) {
    const at::Tensor gradient =
        std::exchange(copies[i].mutable_grad(), at::Tensor());
    if (gradient.defined())
      terms.push_back((originals[i] * gradient.to(run_.device)).sum());
  }
  return loss.detach().to(run_.device);
}

void Gradients::SyncBuffers() {
  if (ddp_ && task_.options.ddp.broadcast_buffers) ddp_->SyncBuffers();
}

}  // namespace lockstep::internal::inline train
