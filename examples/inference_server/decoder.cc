#include "decoder.h"

#include <utility>

#include "ATen/ATen.h"

namespace example {

Decoder::Decoder(const Weights& whole, Group group) : group_(std::move(group)) {
  const auto own = [&](const at::Tensor& weight, int64_t dim) {
    return weight.tensor_split(group_->getSize(), dim)[group_->getRank()]
        .contiguous();
  };
  own_ = {whole.embedding, own(whole.up, 0), own(whole.down, 1), whole.bias,
          own(whole.head, 0)};
}

at::Tensor Decoder::OwnLogits(const Tokens& tokens) const {
  const at::Tensor context =
      own_.embedding.index_select(0, at::tensor(tokens).to(device())).mean(0);
  std::vector<at::Tensor> sum = {
      at::linear(at::gelu(at::linear(context, own_.up)), own_.down)};
  group_->allreduce(sum)->wait();
  return at::linear(context + sum[0] + own_.bias, own_.head);
}

int64_t Decoder::NextToken(const Tokens& tokens) const {
  std::vector<at::Tensor> own = {OwnLogits(tokens)};
  const at::Tensor all =
      at::empty({group_->getSize(), own[0].numel()}, own[0].options());
  std::vector<std::vector<at::Tensor>> parts = {all.unbind()};
  group_->allgather(parts, own)->wait();
  return all.argmax().item<int64_t>();
}

}  // namespace example
