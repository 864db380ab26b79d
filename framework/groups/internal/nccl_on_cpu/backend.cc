#include "lockstep/groups/internal/nccl_on_cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/empty_like.h"
#include "ATen/ops/zeros.h"
#include "lockstep/groups/internal/nccl_facts.h"
#include "lockstep/groups/internal/nccl_on_cpu/arguments.h"
#include "lockstep/groups/internal/nccl_on_cpu/streams.h"
#include "lockstep/groups/internal/torch_version.h"
#include "torch/csrc/distributed/c10d/Utils.hpp"

namespace lockstep::internal::inline groups {
namespace {

using c10d::OpType;
using GlooOptionsPtr = c10::intrusive_ptr<c10d::ProcessGroupGloo::Options>;

Tensors Each(const Tensors& tensors, at::Tensor (*view)(const at::Tensor&)) {
  Tensors views(tensors.size());
  std::ranges::transform(tensors, views.begin(), view);
  return views;
}

bool HaveOneShape(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return tensor.sizes() == tensors[0].sizes();
  });
}

// Each method tests its arguments as ProcessGroupNCCL does, and queues a
// function that sees the tensors as NCCL would: mostly as raw memory.
class NcclOnCpu final : public c10d::Backend, public HasNcclMode {
 public:
  using WorkPtr = CpuStreams::WorkPtr;

  NcclOnCpu(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
            const GlooOptionsPtr& gloo, NcclMode mode)
      : Backend(rank, size),
        gloo_options_(gloo),
        options_(c10::make_intrusive<Options>("nccl_on_cpu", gloo->timeout)),
        streams_(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size,
                                                             gloo),
                 mode) {}

  // NOLINTNEXTLINE(readability-const-return-type): the base's signature.
  const std::string getBackendName() const override { return "nccl_on_cpu"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  NcclMode nccl_mode() const override { return streams_.mode(); }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

  void setTimeout(std::chrono::milliseconds timeout) override {
    options_->timeout = timeout;
    streams_.gloo().setTimeout(timeout);
  }
  void eagerConnectSingleDevice(at::Device /*device*/) override {
    streams_.MakeEager();
  }
  void startCoalescing() override { streams_.StartBatch(); }
  WorkPtr endCoalescing() override { return streams_.EndBatch(); }
  void waitForPendingWorks() override { streams_.AwaitAll(); }
  void shutdown() override { streams_.Shutdown(); }
  void abort() override { streams_.Abort(); }

  c10::intrusive_ptr<Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store,
      const std::vector<int>& members,
      const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(members, rank_);
    if (own == members.end()) return nullptr;
    const auto gloo = c10d::ProcessGroupGloo::Options::create(
        (options ? options : options_)->timeout);
    gloo->devices = gloo_options_->devices;
    return NewNcclOnCpu(store, static_cast<int>(own - members.begin()),
                        static_cast<int>(members.size()), gloo, nccl_mode());
  }

  WorkPtr send(Tensors& tensors, int to, int /*tag*/) override {
    RequireNoGaps(OnlyTensor(tensors));
    RequireMember(to, size_, "peer");
    return streams_.AddTransfer(tensors[0], to, /*sends=*/true);
  }

  WorkPtr recv(Tensors& tensors, int from, int /*tag*/) override {
    RequireNoGaps(OnlyTensor(tensors));
    RequireMember(from, size_, "peer");
    return streams_.AddTransfer(tensors[0], from, /*sends=*/false);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return Add(OpType::BARRIER, {}, options,
               [](GlooLink& link) { link.Reduce(at::zeros({1}), {}); });
  }

  WorkPtr broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) override {
    const at::Tensor tensor = AsReal(OnlyTensor(tensors));
    RequireNcclLayout(tensor);
    const int64_t root = options.rootRank + options.rootTensor;
    const at::Tensor data = RawMemory(tensor);
    return AddExchange(OpType::BROADCAST, tensors, options,
                       Tensors(size_, root == rank_ ? data : at::Tensor()),
                       OnlyFor(root, data));
  }

  WorkPtr allreduce(Tensors& tensors,
                    const c10d::AllreduceOptions& options) override {
    const at::Tensor tensor = AsReal(OnlyTensor(tensors), options.reduceOp);
    RequireNcclLayout(tensor);
    return AddReductions(OpType::ALLREDUCE, tensors, options, {tensor},
                         {tensor});
  }

  WorkPtr allreduce_coalesced(
      Tensors& tensors,
      const c10d::AllreduceCoalescedOptions& options) override {
    TORCH_CHECK_VALUE(!tensors.empty(), "NCCL got no tensor");
    for (const at::Tensor& tensor : tensors) {
      RequireNoGaps(tensor);
      TORCH_CHECK_TYPE(tensor.scalar_type() == tensors[0].scalar_type(),
                       "Tensors must have identical type on NCCL");
    }
    return AddReductions(OpType::COALESCED, tensors, options, tensors, tensors);
  }

  WorkPtr reduce(Tensors& tensors,
                 const c10d::ReduceOptions& options) override {
    const at::Tensor tensor = AsReal(OnlyTensor(tensors), options.reduceOp);
    RequireNcclLayout(tensor);
    const int64_t root = options.rootRank + options.rootTensor;
    RequireMember(root, size_, "root");
    return AddReductions(OpType::REDUCE, tensors, options, {tensor},
                         {root == rank_ ? tensor : at::empty_like(tensor)});
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const at::Tensor& input = OnlyTensor(inputs);
    RequireNcclLayout(input);
    const Tensors& parts = OnlyList(outputs, size_);
    std::ranges::for_each(parts, RequireMovable);
    RequireParts(parts[rank_], input, 1);
    if (!HaveOneShape(parts)) {
      return AddExchange(OpType::ALLGATHER, parts, options,
                         Tensors(size_, RawMemory(input)),
                         Each(parts, RawMemory));
    }
    return Add(
        OpType::ALLGATHER, parts, options,
        [own = Untracked(input), all = Each(parts, Untracked)](GlooLink& link) {
          const at::Tensor flat = own.contiguous().view({-1});
          const Tensors rows =
              at::empty({std::ssize(all), flat.numel()}, flat.options())
                  .unbind();
          link.Exchange(Tensors(all.size(), flat), rows);
          for (size_t i = 0; i < all.size(); ++i)
            all[i].copy_(rows[i].view(all[i].sizes()));
        });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    RequireNcclLayout(input);
    RequireNcclLayout(output);
    return AddFlatGathers(OpType::_ALLGATHER_BASE, {output}, {input}, options);
  }

  WorkPtr allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return AddFlatGathers(OpType::COALESCED, outputs, inputs, options);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const at::Tensor& input = OnlyTensor(inputs);
    RequireNcclLayout(input);
    const Tensors parts = PartsOfRoot(outputs, input, options.rootRank);
    return AddExchange(OpType::GATHER, parts, options,
                       OnlyFor(options.rootRank, RawMemory(input)),
                       parts.empty() ? Tensors(size_) : Each(parts, RawMemory));
  }

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override {
    RequireNcclLayout(input);
    Tensors parts(size_);
    if (options.rootRank == rank_) {
      RequireNcclLayout(output);
      RequireParts(output, input, size_);
      parts = RawMemory(output).tensor_split(size_);
    }
    return AddExchange(OpType::GATHER, {output}, options,
                       OnlyFor(options.rootRank, RawMemory(input)), parts);
  }
#endif

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    const at::Tensor& output = OnlyTensor(outputs);
    RequireMovable(output);
    const Tensors parts = PartsOfRoot(inputs, output, options.rootRank);
    return AddExchange(OpType::SCATTER, outputs, options,
                       parts.empty() ? Tensors(size_) : Each(parts, RawMemory),
                       OnlyFor(options.rootRank, RawMemory(output)));
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    const at::Tensor& output = OnlyTensor(outputs);
    RequireNcclLayout(output);
    RequireReducible(output, options.reduceOp);
    const Tensors& parts = OnlyList(inputs, size_);
    std::ranges::for_each(parts, RequireMovable);
    RequireParts(parts[rank_], output, 1);
    // For parts of one shape, NCCL writes to a contiguous copy of the output,
    // which the caller never sees.
    const bool even = HaveOneShape(parts);
    const bool is_dropped = even && !output.is_contiguous();
    return Add(
        OpType::REDUCE_SCATTER, outputs, options,
        [all = Each(parts, even ? Untracked : RawMemory),
         own = RawMemory(is_dropped ? at::empty_like(output) : output),
         reduce = options.reduceOp, rank = rank_](GlooLink& link) {
          Tensors flat;
          std::vector<int64_t> sizes;
          for (const at::Tensor& part : all) {
            flat.push_back(part.reshape({-1}));
            sizes.push_back(part.numel());
          }
          own.copy_(
              link.Reduce(at::cat(flat), reduce).split_with_sizes(sizes)[rank]);
        });
  }

  WorkPtr _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    RequireParts(input, output, size_);
    return AddReductions(OpType::_REDUCE_SCATTER_BASE, {output}, options,
                         {input}, {output});
  }

  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    RequirePairs(inputs, outputs);
    return AddReductions(OpType::COALESCED, outputs, options, inputs, outputs);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return AddExchange(OpType::ALLTOALL_BASE, {output}, options,
                       Rows(input, input_splits), Rows(output, output_splits));
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    for (const Tensors& list : {outputs, inputs})
      std::ranges::for_each(Tensors(OnlyList({list}, size_)),
                            RequireNcclLayout);
    return AddExchange(OpType::ALLTOALL, outputs, options,
                       Each(inputs, RawMemory), Each(outputs, RawMemory));
  }

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
  // These are LibTorch 2.14's names for methods above. Their defaults would
  // throw when they are called from a backend that itself relies on them.
  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& options) override {
    return _allgather_base(output, input, options);
  }
  WorkPtr all_gather_single_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr reduce_scatter_single(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    return _reduce_scatter_base(output, input, options);
  }
  WorkPtr reduce_scatter_single_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_splits,
                            std::vector<int64_t>& input_splits,
                            const c10d::AllToAllOptions& options) override {
    return alltoall_base(output, input, output_splits, input_splits, options);
  }
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return gather_into_tensor(output, input, options);
  }
#endif

  WorkPtr recvAnysource(Tensors& /*tensors*/, int /*tag*/) override {
    RefuseAsUnsupported("recvAnysource");
  }
  void monitoredBarrier(const c10d::BarrierOptions& /*options*/,
                        bool /*wait_for_all*/) override {
    RefuseAsUnsupported("monitoredBarrier");
  }
  WorkPtr allgather_coalesced(
      TensorLists& /*outputs*/, Tensors& /*inputs*/,
      const c10d::AllgatherOptions& /*options*/) override {
    RefuseAsUnsupported("allgather_coalesced");
  }
  WorkPtr allreduce_sparse(Tensors& /*tensors*/,
                           const c10d::AllreduceOptions& /*options*/) override {
    RefuseAsUnsupported("an allreduce of sparse tensors");
  }

 private:
  // Like NCCL, this ignores the timeout among a call's options.
  WorkPtr Add(OpType type, Tensors outputs, const auto& options,
              CpuStreams::Collective run) {
    ++collectives_;
    return streams_.AddCollective(type, std::move(outputs), options.asyncOp,
                                  std::move(run));
  }

  WorkPtr AddExchange(OpType type, Tensors outputs, const auto& options,
                      Tensors to, Tensors from) {
    return Add(type, std::move(outputs), options,
               [to = std::move(to), from = std::move(from)](GlooLink& link) {
                 link.Exchange(to, from);
               });
  }

  // Reduces each of `from`. Its tensor in `to` gets all of the result if it is
  // as large, and otherwise this rank's part.
  WorkPtr AddReductions(OpType type, Tensors outputs, const auto& options,
                        const Tensors& from, const Tensors& to) {
    for (const at::Tensor& each : from)
      RequireReducible(each, options.reduceOp);
    return Add(
        type, std::move(outputs), options,
        [from = Each(from, RawMemory), to = Each(to, RawMemory),
         reduce = options.reduceOp, rank = rank_](GlooLink& link) {
          for (size_t i = 0; i < from.size(); ++i) {
            const int64_t count = to[i].numel();
            const int64_t first = count == from[i].numel() ? 0 : rank * count;
            to[i].copy_(link.Reduce(from[i], reduce).narrow(0, first, count));
          }
        });
  }

  WorkPtr AddFlatGathers(OpType type, const Tensors& outputs,
                         const Tensors& inputs,
                         const c10d::AllgatherOptions& options) {
    RequirePairs(outputs, inputs);
    return Add(type, outputs, options,
               [all = Each(outputs, RawMemory), own = Each(inputs, RawMemory),
                size = size_](GlooLink& link) {
                 for (size_t i = 0; i < own.size(); ++i)
                   link.Exchange(Tensors(size, own[i]),
                                 all[i].tensor_split(size));
               });
  }

  void RequirePairs(const Tensors& wholes, const Tensors& parts) const {
    TORCH_CHECK_VALUE(!parts.empty() && wholes.size() == parts.size(),
                      "NCCL needs as many outputs as inputs, and one or more");
    for (size_t i = 0; i < parts.size(); ++i)
      RequireParts(wholes[i], parts[i], size_);
  }

  // Returns a list for Exchange() that has nothing for the other members.
  Tensors OnlyFor(int64_t root, const at::Tensor& data) const {
    RequireMember(root, size_, "root");
    Tensors list(size_);
    list[root] = data;
    return list;
  }

  // Returns the list of a gather or a scatter, which only the root may give.
  Tensors PartsOfRoot(const TensorLists& lists, const at::Tensor& own,
                      int64_t root) const {
    RequireMember(root, size_, "root");
    if (root != rank_) {
      TORCH_CHECK_VALUE(lists.empty(), "on NCCL only the root may give a list");
      return {};
    }
    const Tensors& parts = OnlyList(lists, size_);
    for (const at::Tensor& part : parts) {
      RequireParts(part, own, 1);
      TORCH_CHECK_VALUE(part.sizes() == own.sizes(),
                        "NCCL needs all tensors here to have the shape ",
                        own.sizes());
    }
    return parts;
  }

  // Splits the memory of a tensor by its first dimension.
  Tensors Rows(const at::Tensor& tensor, std::vector<int64_t> splits) const {
    RequireNcclLayout(tensor);
    c10d::checkSplitSizes(splits, tensor, size_);
    if (splits.empty()) return RawMemory(tensor).tensor_split(size_);
    for (int64_t& split : splits)
      split *= tensor.numel() / std::max<int64_t>(tensor.size(0), 1);
    return RawMemory(tensor).split_with_sizes(splits);
  }

  const GlooOptionsPtr gloo_options_;
  const c10::intrusive_ptr<Options> options_;
  CpuStreams streams_;
  std::atomic<uint64_t> collectives_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> NewNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    const GlooOptionsPtr& gloo, NcclMode mode) {
  gloo->threads = 1;  // Only one collective runs at a time.
  return c10::make_intrusive<NcclOnCpu>(store, rank, size, gloo, mode);
}

}  // namespace lockstep::internal::inline groups
