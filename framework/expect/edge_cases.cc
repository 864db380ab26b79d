#include "lockstep/expect/edge_cases.h"

#include <numeric>
#include <vector>

#include "ATen/ATen.h"
#include "lockstep/expect/group.h"
#include "lockstep/expect/internal/parity/shares.h"
#include "lockstep/harness/rank.h"
#include "lockstep/internal/base/all_ranks.h"
#include "torch/csrc/autograd/variable.h"

namespace lockstep {

std::ostream& operator<<(std::ostream& out, Shares shares) {
  constexpr std::array kNames = {"even", "uneven", "first_empty", "last_empty"};
  return out << kNames.at(static_cast<size_t>(shares));
}

Batch OwnRows(const Batch& batch, Shares shares,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  return internal::TakeShare(batch, shares, group);
}

at::Tensor Strided(const at::Tensor& tensor) {
  std::vector<int64_t> reversed(tensor.dim());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const at::Tensor transposed = tensor.permute(reversed);
  return at::stack({transposed, at::zeros_like(transposed)}, -1)
      .contiguous()
      .select(-1, 0)
      .permute(reversed);
}

at::Tensor WithStridedGradient(const at::Tensor& tensor) {
  const at::Tensor copy = tensor.clone();
  TORCH_CHECK(copy.requires_grad(),
              "WithStridedGradient: the tensor requires no gradient, or grad "
              "mode is off");
  copy.register_hook([](const at::Tensor& gradient) {
    return gradient.defined() ? Strided(gradient) : gradient;
  });
  return copy;
}

c10::intrusive_ptr<c10d::ProcessGroup> GroupWithoutRankZero() {
  TORCH_CHECK(WorldSize() > 1,
              "GroupWithoutRankZero() needs a world of 2 ranks or more");
  std::vector<int> ranks = internal::AllRanks(WorldSize());
  std::erase(ranks, 0);
  return NewGroup(ranks, "without rank 0");
}

}  // namespace lockstep
