#include "lockstep/groups/checked.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/call.h"
#include "lockstep/groups/internal/backend_facts.h"
#include "lockstep/groups/internal/call_observer.h"
#include "lockstep/groups/internal/checked_groups.h"
#include "lockstep/groups/internal/checked_work.h"
#include "lockstep/groups/internal/compute_threads.h"
#include "lockstep/groups/internal/forwarding_backend.h"
#include "lockstep/groups/internal/regrouping.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/base/own_ids.h"

namespace lockstep {
namespace internal::inline groups {
namespace {

using std::chrono::milliseconds;

// What the options of all collectives have. Sends and receives have the
// default.
struct CommonOptions {
  CommonOptions() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  CommonOptions(const auto& options)
      : timeout(options.timeout), async(options.asyncOp) {}

  milliseconds timeout = c10d::kUnsetTimeout;
  bool async = true;
};

// The backend that Checked() returns. Each method copies its tensor handles, so
// that shadows can replace them without affecting the caller. It has the
// Describer turn the arguments into a Request, and gives that to
// CheckedCalls::Run() with a lambda that makes the real call.
class CheckedBackend final : public ForwardingBackend {
 public:
  CheckedBackend(BackendPtr backend, Recorder& recorder, std::string name,
                 std::vector<int> ranks)
      : ForwardingBackend(std::move(backend)),
        recorder_(recorder),
        facts_{FamilyOf(*real()), std::move(name), std::move(ranks), getRank(),
               ModeOf(*real(), /*connected_eagerly=*/false)},
        id_(recorder.Join(facts_.name, facts_.ranks)),
        short_timeout_(HasShortTimeout(*real())) {}

  ~CheckedBackend() override { NoteClosed(); }

  uint64_t id() const { return id_; }
  const std::vector<int>& ranks() const { return facts_.ranks; }
  void AcceptRenaming() { accepts_renaming_ = true; }

  void setGroupUid(const std::string& uid) override {
    ForwardingBackend::setGroupUid(uid);
    Rename(uid);
  }

  WorkPtr broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) override {
    Tensors all = tensors;
    return Run(describe_.Broadcast(all, options), options,
               [&] { return real()->broadcast(all, options); });
  }

  WorkPtr allreduce(Tensors& tensors,
                    const c10d::AllreduceOptions& options) override {
    return AllReduce("allreduce", &Backend::allreduce, tensors, options);
  }

  WorkPtr allreduce_sparse(Tensors& tensors,
                           const c10d::AllreduceOptions& options) override {
    return AllReduce("allreduce_sparse", &Backend::allreduce_sparse, tensors,
                     options);
  }

  WorkPtr allreduce_coalesced(
      Tensors& tensors,
      const c10d::AllreduceCoalescedOptions& options) override {
    return AllReduce("allreduce_coalesced", &Backend::allreduce_coalesced,
                     tensors, options);
  }

  WorkPtr reduce(Tensors& tensors,
                 const c10d::ReduceOptions& options) override {
    Tensors all = tensors;
    return Run(describe_.Reduce(all, options), options,
               [&] { return real()->reduce(all, options); });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.AllGather(out, in), options,
               [&] { return real()->allgather(out, in, options); });
  }

  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.AllGatherCoalesced(out, in), options,
               [&] { return real()->allgather_coalesced(out, in, options); });
  }

  // LibTorch 2.14 has a second name for each of the following methods. Its
  // default for a new name calls the old one, but throws if that default is
  // already running in this thread, even for another backend. So both names are
  // overridden, and each is passed on as itself.

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return AllGatherSingle(&Backend::_allgather_base, output, input, options);
  }

  WorkPtr allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return AllGatherSingleCoalesced(&Backend::allgather_into_tensor_coalesced,
                                    outputs, inputs, options);
  }

  WorkPtr _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    return ReduceScatterSingle(&Backend::_reduce_scatter_base, output, input,
                               options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return ReduceScatterSingleCoalesced(
        &Backend::reduce_scatter_tensor_coalesced, outputs, inputs, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return AllToAllSingle(&Backend::alltoall_base, output, input, output_splits,
                          input_splits, options);
  }

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override {
    return GatherSingle(&Backend::gather_into_tensor, output, input, options);
  }

  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& options) override {
    return AllGatherSingle(&Backend::all_gather_single, output, input, options);
  }

  WorkPtr all_gather_single_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return AllGatherSingleCoalesced(&Backend::all_gather_single_coalesced,
                                    outputs, inputs, options);
  }

  WorkPtr reduce_scatter_single(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    return ReduceScatterSingle(&Backend::reduce_scatter_single, output, input,
                               options);
  }

  WorkPtr reduce_scatter_single_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return ReduceScatterSingleCoalesced(
        &Backend::reduce_scatter_single_coalesced, outputs, inputs, options);
  }

  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_splits,
                            std::vector<int64_t>& input_splits,
                            const c10d::AllToAllOptions& options) override {
    return AllToAllSingle(&Backend::all_to_all_single, output, input,
                          output_splits, input_splits, options);
  }

  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return GatherSingle(&Backend::gather_single, output, input, options);
  }

  c10d::ReconfigureHandle get_reconfigure_handle() const override {
    return HandleWithRank(real()->get_reconfigure_handle(), recorder_.rank());
  }

  // After this the checker treats the backend as a new group. As on the real
  // backend, no other call may be made meanwhile.
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override {
    c10d::ReconfigureOptions plain = options;
    const std::optional<std::vector<int>> ranks = TakeRanksFromHandles(plain);
    WorkPtr work = real()->reconfigure(plain);
    rank_ = real()->getRank();
    size_ = real()->getSize();
    if (!IsActive()) return work;

    NoteAborted();
    facts_.name = absl::StrCat("reconfigured ", options.uuid);
    facts_.ranks = RequireKnown(ranks, "reconfigure", recorder_);
    facts_.member = rank_;
    RequireFit(*real(), facts_.name, facts_.ranks, recorder_);
    id_ = recorder_.Join(facts_.name, facts_.ranks);
    return work;
  }
#endif

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.Gather(out, in, options.rootRank), options,
               [&] { return real()->gather(out, in, options); });
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.Scatter(out, in, options.rootRank), options,
               [&] { return real()->scatter(out, in, options); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.ReduceScatter(out, in, options.reduceOp), options,
               [&] { return real()->reduce_scatter(out, in, options); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    auto [out, in] = std::pair(outputs, inputs);
    return Run(describe_.AllToAll(out, in), options,
               [&] { return real()->alltoall(out, in, options); });
  }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    Tensors all = tensors;
    return Run(describe_.Transfer("send", all, to, tag), {},
               [&] { return real()->send(all, to, tag); });
  }

  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    Tensors all = tensors;
    return Run(describe_.Transfer("recv", all, from, tag), {},
               [&] { return real()->recv(all, from, tag); });
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    Tensors all = tensors;
    return Run(describe_.Transfer("recvAnysource", all, kAnyRank, tag), {},
               [&] { return real()->recvAnysource(all, tag); });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return Run(describe_.Barrier("barrier"), options,
               [&] { return real()->barrier(options); });
  }

  void monitoredBarrier(const c10d::BarrierOptions& options,
                        bool wait_for_all) override {
    const auto pass_on = [&] {
      real()->monitoredBarrier(options, wait_for_all);
      return WorkPtr();
    };
    Run(describe_.Barrier("monitoredBarrier"), options, pass_on,
        /*blocks=*/true);
  }

  void startCoalescing() override {
    real()->startCoalescing();
    calls_.StartBatch();
  }

  WorkPtr endCoalescing() override {
    return calls_.EndBatch([&] { return real()->endCoalescing(); });
  }

  void eagerConnectSingleDevice(at::Device device) override {
    NoteThreadsOf(ThreadRole::kBackend,
                  [&] { ForwardingBackend::eagerConnectSingleDevice(device); });
    facts_.mode = ModeOf(*real(), /*connected_eagerly=*/true);
  }

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store,
                   const std::vector<int>& members,
                   const c10::intrusive_ptr<Options>& options) override {
    BackendPtr part = real()->split(store, members, options);
    if (!part) {
      left_out_of_a_group = true;
      return part;
    }
    std::vector<int> ranks;
    ranks.reserve(members.size());
    for (const int member : members) ranks.push_back(facts_.ranks.at(member));
    return CheckNew(std::move(part), "split of " + facts_.name,
                    std::move(ranks), options);
  }

  BackendPtr shrink(const std::vector<int64_t>& excluded, int flags,
                    const c10::intrusive_ptr<Options>& options) override {
    return CheckNew(real()->shrink(excluded, flags, options),
                    "shrunk from " + facts_.name,
                    RanksAfterShrink(facts_.ranks, excluded), options);
  }

  // The members come from different groups, so the new name mentions none of
  // them.
  BackendPtr merge(const c10::intrusive_ptr<c10d::Store>& store,
                   const c10::intrusive_ptr<Options>& options, const int& rank,
                   const int& size) override {
    if (!IsActive()) return real()->merge(store, options, rank, size);
    AnnounceMerge(*store, rank, recorder_.rank());
    BackendPtr merged = real()->merge(store, options, rank, size);
    const bool all_have_merged = facts_.family == Family::kGloo;
    return CheckNew(std::move(merged), "merged",
                    RequireKnown(RanksAfterMerge(*store, size, all_have_merged),
                                 "merge", recorder_),
                    options);
  }

  void setTimeout(milliseconds timeout) override {
    real()->setTimeout(timeout);
    short_timeout_ = absl::FromChrono(timeout) <= kLongestOwnTimeout;
  }

  void waitForPendingWorks() override {
    AwaitAll([&] { real()->waitForPendingWorks(); });
  }

  void abort() override {
    NoteAborted();
    real()->abort();
  }

  void shutdown() override {
    if (IsNccl(facts_.family)) AwaitAll([&] { real()->shutdown(); });
    NoteClosed();
    if (!IsNccl(facts_.family)) real()->shutdown();
  }

 private:
  void Rename(const std::string& name) {
    // ProcessGroup::splitGroup() makes such a name if it is given none.
    const bool is_generated = absl::StrContains(name, ":split:");
    if (!accepts_renaming_ || !IsActive() || name.empty() ||
        name == facts_.name || is_generated)
      return;
    facts_.name = name;
    recorder_.Rename(id_, name);
  }

  // Checks a backend that this one has made. Its options may be a copy of ours,
  // whose name is then not meant for it.
  BackendPtr CheckNew(BackendPtr backend, const std::string& name,
                      std::vector<int> ranks,
                      const c10::intrusive_ptr<Options>& options) {
    backend = CheckedUntilNamed(std::move(backend), name, std::move(ranks));
    auto* const checked = dynamic_cast<CheckedBackend*>(backend.get());
    if (checked != nullptr && options &&
        options->group_name != name_in_options_)
      checked->Rename(options->group_name);
    return backend;
  }

  template <typename Method, typename ReduceOptions>
  WorkPtr AllReduce(std::string op, Method method, Tensors all,
                    const ReduceOptions& options) {
    return Run(describe_.AllReduce(std::move(op), all, options.reduceOp),
               options, [&] { return (real().get()->*method)(all, options); });
  }

  WorkPtr AllGatherSingle(auto method, at::Tensor out, at::Tensor in,
                          const c10d::AllgatherOptions& options) {
    return Run(
        describe_.AllGatherFlat("all_gather_single", {&out, 1}, {&in, 1}),
        options, [&] { return (*real().*method)(out, in, options); });
  }

  WorkPtr AllGatherSingleCoalesced(auto method, Tensors out, Tensors in,
                                   const c10d::AllgatherOptions& options) {
    return Run(describe_.AllGatherFlat("all_gather_single_coalesced",
                                       absl::MakeSpan(out), absl::MakeSpan(in)),
               options, [&] { return (*real().*method)(out, in, options); });
  }

  WorkPtr GatherSingle(auto method, at::Tensor out, at::Tensor in,
                       const c10d::GatherOptions& options) {
    return Run(describe_.GatherFlat(out, in, options.rootRank), options,
               [&] { return (*real().*method)(out, in, options); });
  }

  WorkPtr ReduceScatterSingle(auto method, at::Tensor out, at::Tensor in,
                              const c10d::ReduceScatterOptions& options) {
    return Run(describe_.ReduceScatterFlat("reduce_scatter_single", {&out, 1},
                                           {&in, 1}, options.reduceOp),
               options, [&] { return (*real().*method)(out, in, options); });
  }

  WorkPtr ReduceScatterSingleCoalesced(
      auto method, Tensors out, Tensors in,
      const c10d::ReduceScatterOptions& options) {
    return Run(describe_.ReduceScatterFlat(
                   "reduce_scatter_single_coalesced", absl::MakeSpan(out),
                   absl::MakeSpan(in), options.reduceOp),
               options, [&] { return (*real().*method)(out, in, options); });
  }

  WorkPtr AllToAllSingle(auto method, at::Tensor out, at::Tensor in,
                         std::vector<int64_t>& output_splits,
                         std::vector<int64_t>& input_splits,
                         const c10d::AllToAllOptions& options) {
    return Run(describe_.AllToAllFlat(out, in, output_splits, input_splits),
               options, [&] {
                 return (*real().*method)(out, in, output_splits, input_splits,
                                          options);
               });
  }

  // Calls `await`, which blocks until all calls of the backend have completed.
  void AwaitAll(absl::FunctionRef<void()> await) {
    if (!IsActive()) return await();
    const CallStates calls = CallState::OfGroup(id_);
    const bool is_nccl = IsNccl(facts_.family);
    if (is_nccl) recorder_.Announce(nccl_event::AwaitGroup{OwnThreadId(), id_});
    Waiting waiting(is_nccl ? calls : CallStates(), /*timed=*/false);
    await();
    waiting.End();
    for (const auto& call : calls)
      call->Settle(is_nccl && call->real() ? call->real()->exception()
                                           : nullptr);
  }

  WorkPtr Run(Request request, CommonOptions options,
              absl::FunctionRef<WorkPtr()> pass_on, bool blocks = false) {
    if (!IsActive()) return pass_on();
    // NCCL ignores the timeout among a call's options.
    request.call.timed =
        short_timeout_ ||
        (options.timeout != c10d::kUnsetTimeout && !IsNccl(facts_.family));
    request.synchronous = !options.async;
    recorder_.Annotate(id_, request.call);
    if (const auto observe = call_observer.load())
      observe(ObserveCall(request, facts_));
    return calls_.Run(std::move(request), blocks, pass_on);
  }

  // Returns false in a process that the rank has forked.
  bool IsActive() const { return ActiveRecorder() == &recorder_; }

  void NoteAborted() {
    if (!IsActive()) return;
    recorder_.NoteAborted(id_);
    if (IsNccl(facts_.family)) recorder_.Announce(nccl_event::GiveUp{id_});
    for (const auto& call : CallState::OfGroup(id_)) call->NoteBackendAborted();
  }

  void NoteClosed() {
    if (IsActive()) recorder_.NoteClosed(id_);
  }

  Recorder& recorder_;
  GroupFacts facts_;
  const Describer describe_{facts_};
  uint64_t id_;
  std::atomic<bool> short_timeout_;
  const std::string name_in_options_ = NameInOptions(*real());
  bool accepts_renaming_ = false;
  CheckedCalls calls_{recorder_, facts_};
};

}  // namespace

BackendPtr CheckedUntilNamed(BackendPtr backend, const std::string& name,
                             std::vector<int> global_ranks) {
  // A backend of the user's may have returned one that is checked and named.
  if (Unwrap(backend) != backend) return backend;
  backend = Checked(std::move(backend), name, std::move(global_ranks));
  if (auto* checked = dynamic_cast<CheckedBackend*>(backend.get()))
    checked->AcceptRenaming();
  return backend;
}

std::vector<int> CheckedMembersOf(const c10d::Backend& backend) {
  const auto* checked = dynamic_cast<const CheckedBackend*>(&backend);
  return checked != nullptr ? checked->ranks() : std::vector<int>();
}

bool HasCallsInFlight(const c10d::Backend& backend) {
  const auto* checked = dynamic_cast<const CheckedBackend*>(&backend);
  return checked != nullptr && !CallState::OfGroup(checked->id()).empty();
}

}  // namespace internal::inline groups

c10::intrusive_ptr<c10d::Backend> Checked(
    c10::intrusive_ptr<c10d::Backend> backend, const std::string& name,
    std::vector<int> global_ranks) {
  internal::Recorder* const recorder = internal::ActiveRecorder();
  if (recorder == nullptr || !backend || Unwrap(backend) != backend) {
    return backend;
  }
  if (global_ranks.empty())
    global_ranks = internal::AllRanks(recorder->world_size());
  internal::RequireFit(*backend, name, global_ranks, *recorder);
  return c10::make_intrusive<internal::CheckedBackend>(
      std::move(backend), *recorder, name, std::move(global_ranks));
}

c10::intrusive_ptr<c10d::Backend> Unwrap(
    const c10::intrusive_ptr<c10d::Backend>& backend) {
  const auto* checked = dynamic_cast<internal::CheckedBackend*>(backend.get());
  return checked != nullptr ? checked->real() : backend;
}

}  // namespace lockstep
