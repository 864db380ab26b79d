#include "lockstep/groups/internal/nccl_on_cpu/gloo_link.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "ATen/ops/scalar_tensor.h"
#include "c10/core/InferenceMode.h"

namespace lockstep::internal::inline groups {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

// Gloo's tags. A transfer's communicator, 0 or 1, is added to the last two.
constexpr int kCollectiveTag = 0;
constexpr int kTransferTag = 1;
constexpr int kConnectionTag = 3;

at::Tensor ViewOfMemory(const at::Tensor& tensor, at::IntArrayRef sizes,
                        at::IntArrayRef strides) {
  // A stream's thread could not write to an inference tensor.
  const c10::InferenceMode off(false);
  return at::from_blob(
      tensor.data_ptr(), sizes, strides,
      [storage = tensor.storage()](void* /*data*/) {},
      at::TensorOptions(tensor.scalar_type()));
}

void CopyBytes(const at::Tensor& from, const at::Tensor& to) {
  TORCH_CHECK_VALUE(from.nbytes() == to.nbytes(), "a rank gives itself ",
                    from.nbytes(), " bytes on NCCL, and expects ", to.nbytes());
  if (to.nbytes() > 0)
    std::memmove(to.data_ptr(), from.data_ptr(), to.nbytes());
}

// NCCL scales each rank's values before it sums them, by a factor of their
// dtype.
void Scale(const at::Tensor& values, const at::Tensor& factor) {
  values.mul_(factor.to(values.scalar_type()).reshape({}));
}

}  // namespace

at::Tensor RawMemory(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(
      tensor.numel() == 0 ||
          (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <=
              tensor.storage().nbytes(),
      "NCCL ignores strides here, and would go past the end of this tensor's "
      "memory");
  return ViewOfMemory(tensor, {tensor.numel()}, {1});
}

at::Tensor Untracked(const at::Tensor& tensor) {
  return ViewOfMemory(tensor, tensor.sizes(), tensor.strides());
}

c10::intrusive_ptr<c10d::Work> GlooLink::Post(const at::Tensor& data, int peer,
                                              bool sends, int tag) {
  Tensors tensors = {data};
  return sends ? gloo_->send(tensors, peer, tag)
               : gloo_->recv(tensors, peer, tag);
}

// On Gloo neither a send nor its receive ends before both have been made.
void GlooLink::Connect(const std::vector<Transfer>& transfers) {
  Works works;
  works.reserve(transfers.size());
  for (const Transfer& each : transfers) {
    works.push_back(Post(at::empty({1}, at::kByte).zero_(), each.peer,
                         each.sends, kConnectionTag + each.communicator));
  }
  for (const auto& work : works) work->wait();
}

void GlooLink::Run(const std::vector<Transfer>& transfers,
                   absl::FunctionRef<void()> meanwhile,
                   const std::shared_ptr<void>& token) {
  std::deque<at::Tensor> to_itself;
  for (const Transfer& each : transfers) {
    if (each.sends && each.peer == gloo_->getRank())
      to_itself.push_back(each.data);
  }
  Works receives;
  for (const auto& [data, peer, sends, communicator] : transfers) {
    const int tag = kTransferTag + communicator;
    if (peer == gloo_->getRank()) {
      if (sends) continue;
      CopyBytes(to_itself.front(), data);
      to_itself.pop_front();
    } else if (!sends) {
      receives.push_back(Post(data, peer, sends, tag));
    } else {
      auto work = Post(data.clone(), peer, sends, tag);
      const std::scoped_lock lock(mutex_);
      sends_[{peer, tag}].Add([gloo = gloo_, work = std::move(work), token] {
        // If the connection is lost, the receiver gets the error.
        try {
          work->wait();
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        }
      });
    }
  }
  meanwhile();
  for (const auto& work : receives) work->wait();
}

void GlooLink::Exchange(const Tensors& to, const Tensors& from) {
  const int own = gloo_->getRank();
  if (to[own].defined() && from[own].defined()) CopyBytes(to[own], from[own]);
  Works works;
  for (const bool sends : {false, true}) {
    for (int peer = 0; peer < gloo_->getSize(); ++peer) {
      const at::Tensor& data = (sends ? to : from)[peer];
      if (peer != own && data.defined() && data.numel() > 0)
        works.push_back(Post(data, peer, sends, kCollectiveTag));
    }
  }
  for (const auto& work : works) work->wait();
}

at::Tensor GlooLink::Reduce(const at::Tensor& data,
                            const c10d::ReduceOp& reduce) {
  using Op = c10d::ReduceOp;
  const at::ScalarType dtype = data.scalar_type();
  Tensors values = {at::isFloat8Type(dtype) ? data.to(at::kFloat)
                    : dtype == at::kBool    ? data.view(at::kByte).clone()
                                            : data.clone()};
  const bool averages = reduce.op_ == Op::AVG;
  const bool is_floating = at::isFloatingType(dtype);
  Op::RedOpType op = averages ? Op::SUM : reduce.op_;
  if (op == Op::PREMUL_SUM) {
    const auto& factor =
        static_cast<const c10d::NCCLPreMulSumSupplement&>(*reduce.supplement_);
    Scale(values[0],
          factor.tensor_factor.defined()
              ? factor.tensor_factor.detach()
              : at::scalar_tensor(factor.double_factor, at::kDouble));
    op = Op::SUM;
  } else if (averages && is_floating) {
    Scale(values[0], at::scalar_tensor(1.0 / gloo_->getSize(), at::kDouble));
  } else if (op == Op::SUM && dtype == at::kBool) {
    op = Op::MAX;
  }
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  gloo_->allreduce(values, options)->wait();
  if (averages && !is_floating) values[0].div_(gloo_->getSize(), "trunc");
  return dtype == at::kBool ? values[0].view(dtype) : values[0].to(dtype);
}

}  // namespace lockstep::internal::inline groups
