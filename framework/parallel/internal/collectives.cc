#include "lockstep/parallel/internal/collectives.h"

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "ATen/ATen.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline parallel {
namespace {

// LibTorch 2.14 renames the collectives that these two functions call.
template <typename Group>
void AllGather(Group& group, at::Tensor all, at::Tensor own) {
  if constexpr (requires { group.all_gather_single(all, own); }) {
    group.all_gather_single(all, own)->wait();
  } else {
    group._allgather_base(all, own)->wait();
  }
}

template <typename Group>
void ReduceScatter(Group& group, at::Tensor own, at::Tensor all) {
  if constexpr (requires { group.reduce_scatter_single(own, all); }) {
    group.reduce_scatter_single(own, all)->wait();
  } else {
    group._reduce_scatter_base(own, all)->wait();
  }
}

at::Tensor Reals(const at::Tensor& tensor) {
  return (tensor.is_complex() ? at::view_as_real(tensor) : tensor).view({-1});
}

}  // namespace

void AllGatherFlat(const at::Tensor& all, const at::Tensor& own,
                   const GroupPtr& group) {
  if (own.numel() == 0) return;
  const c10::Device device = DeviceFor(group, own.device());
  const at::Tensor staged = all.to(device);
  AllGather(*group, staged.view({-1}).view(at::kByte),
            own.to(device).view({-1}).view(at::kByte));
  if (!staged.is_same(all)) all.copy_(staged);
}

at::Tensor SumOwnRow(const at::Tensor& rows, const GroupPtr& group) {
  const at::Tensor staged = rows.to(DeviceFor(group, rows.device()));
  if (rows.size(0) == 1) {
    std::vector<at::Tensor> tensors = {Reals(staged)};
    group->allreduce(tensors)->wait();
    return staged[0].to(rows.device());
  }
  const at::Tensor sum = at::empty({rows.size(1)}, staged.options());
  ReduceScatter(*group, Reals(sum), Reals(staged));
  return sum.to(rows.device());
}

void RequireSameStep(const std::string& step, c10::Device device,
                     const GroupPtr& group) {
  if (group->getSize() == 1) return;
  // Use the CPU if the group supports it, so that the check need not wait for a
  // GPU.
  if (DeviceFor(group, c10::kCPU).is_cpu()) device = c10::kCPU;
  const auto hash = static_cast<int64_t>(std::hash<std::string>()(step));
  const at::Tensor own =
      at::full({1}, hash, at::device(device).dtype(at::kLong));
  const at::Tensor all = at::empty({group->getSize()}, own.options());
  AllGatherFlat(all, own, group);
  if (all.eq(hash).all().item<bool>()) return;

  std::map<std::string, std::vector<int>> ranks_by_step;
  int rank = 0;
  for (const std::string& each : GatherText(step, device, group)) {
    ranks_by_step[each].push_back(rank++);
  }
  TORCH_CHECK(false,
              "Sharded: all ranks of a group must use the same units in "
              "the same order, but there are ",
              NameRanksByKey(ranks_by_step, "at"));
}

}  // namespace lockstep::internal::inline parallel
