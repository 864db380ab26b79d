#include "pipeline.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ATen/ATen.h"

namespace example {

Stage::Stage(torch::nn::Sequential layers, Group group)
    : layers_(std::move(layers)), group_(std::move(group)) {
  // A lazy NCCL group's first batch would wait for all members.
  group_->barrier()->wait();
}

void Stage::Exchange(int neighbour, const at::Tensor& out,
                     const at::Tensor& in) {
  if (neighbour < 0 || neighbour >= group_->getSize()) return;
  const c10::DeviceType device = (out.defined() ? out : in).device().type();
  std::vector<at::Tensor> sent = {out.defined() ? out.detach().contiguous()
                                                : out};
  std::vector<at::Tensor> received = {in};
  group_->startCoalescing(device);
  if (out.defined()) group_->send(sent, neighbour, 0);
  if (in.defined()) group_->recv(received, neighbour, 0);
  group_->endCoalescing(device)->wait();
}

at::Tensor Stage::Step(const at::Tensor& inputs, const at::Tensor& targets,
                       int64_t micro_batches) {
  const int previous = group_->getRank() - 1;
  const int next = group_->getRank() + 1;
  const bool is_last = next == group_->getSize();
  // Each has a tensor for each micro-batch. Later stages overwrite their
  // inputs.
  std::vector<at::Tensor> in;
  for (const at::Tensor& rows : inputs.chunk(micro_batches))
    in.push_back(rows.clone());
  std::vector<at::Tensor> out(micro_batches);
  const at::Tensor gradient = at::empty_like(in[0]);

  const auto forward = [&](int64_t i) {
    out[i] = layers_->forward(in[i].requires_grad_());
    if (is_last)
      out[i] =
          at::mse_loss(out[i], targets.chunk(micro_batches)[i]) / micro_batches;
  };
  const auto backward = [&](int64_t i) {
    out[i].backward(is_last ? at::Tensor() : gradient);
  };

  const int64_t warm_up =
      std::min<int64_t>(group_->getSize() - next, micro_batches);
  for (int64_t i = 0; i < warm_up; ++i) {
    Exchange(previous, {}, in[i]);
    forward(i);
    Exchange(next, out[i], {});
  }
  if (warm_up < micro_batches) Exchange(previous, {}, in[warm_up]);
  for (int64_t i = warm_up; i < micro_batches; ++i) {
    forward(i);
    Exchange(next, out[i], gradient);
    backward(i - warm_up);
    Exchange(previous, in[i - warm_up].grad(),
             i + 1 < micro_batches ? in[i + 1] : at::Tensor());
  }
  for (int64_t i = micro_batches - warm_up; i < micro_batches; ++i) {
    Exchange(next, {}, gradient);
    backward(i);
    Exchange(previous, in[i].grad(), {});
  }
  return is_last ? at::stack(out).sum().detach() : at::Tensor();
}

}  // namespace example
