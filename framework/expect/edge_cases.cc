#include "lockstep/expect/edge_cases.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "ATen/ATen.h"
#include "lockstep/expect/group.h"
#include "lockstep/expect/parity.h"
#include "lockstep/harness/rank.h"
#include "lockstep/internal/base/all_ranks.h"
#include "torch/csrc/autograd/variable.h"

namespace lockstep {
namespace {

// Returns the first row of rank `index`, or `rows` for the index `count`.
int64_t FirstRow(int64_t rows, Shares shares, int64_t count, int64_t index) {
  if (shares == Shares::kUneven) {
    // Each rank has one row, and a part of the rest that grows with its index.
    return index +
           (rows - count) * (index * (index + 1)) / (count * (count + 1));
  }
  const int64_t before = shares == Shares::kFirstEmpty
                             ? std::max<int64_t>(index - 1, 0)
                             : std::min(index, count - 1);
  return rows * before / (count - 1);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Shares shares) {
  constexpr std::array kNames = {"even", "uneven", "first_empty", "last_empty"};
  return out << kNames.at(static_cast<size_t>(shares));
}

Batch OwnRows(const Batch& batch, Shares shares,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const int count = group ? group->getSize() : WorldSize();
  const int index = group ? group->getRank() : Rank();
  if (shares == Shares::kEven || count == 1) return OwnRows(batch, group);
  Batch own = batch;
  for (at::Tensor& tensor : own) {
    if (!tensor.defined() || tensor.dim() == 0) continue;
    const int64_t rows = tensor.size(0);
    TORCH_CHECK(shares != Shares::kUneven || rows > count,
                "OwnRows: uneven shares need more rows than the ", count,
                " ranks, and there are ", rows);
    tensor = tensor.slice(0, FirstRow(rows, shares, count, index),
                          FirstRow(rows, shares, count, index + 1));
  }
  return own;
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
