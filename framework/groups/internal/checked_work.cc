#include "lockstep/groups/internal/checked_work.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "c10/util/ScopeExit.h"
#include "lockstep/check/internal/rank/call_turn.h"
#include "lockstep/check/scopes.h"
#include "lockstep/groups/internal/checked_future.h"
#include "lockstep/groups/internal/compute_threads.h"
#include "lockstep/groups/internal/cuda_graphs.h"
#include "lockstep/groups/internal/injected.h"
#include "lockstep/groups/internal/layouts.h"
#include "lockstep/groups/internal/torch_version.h"
#include "lockstep/internal/base/own_ids.h"

namespace lockstep::internal::inline groups {

class WorkHandle {
 public:
  explicit WorkHandle(std::shared_ptr<CallState> call)
      : call_(std::move(call)) {}
  WorkHandle(const WorkHandle&) = delete;

  ~WorkHandle() {
    // In a forked child, the call still belongs to the parent.
    if (ActiveRecorder() == &call_->in_flight().recorder())
      call_->NoteDropped();
  }

  const std::shared_ptr<CallState>& call() const { return call_; }

 private:
  const std::shared_ptr<CallState> call_;
};

namespace {

// The work that the program gets. It forwards to the real work, and tells the
// calls' states what the program has learned.
class CheckedWork final : public c10d::Work {
 public:
  CheckedWork(WorkPtr real, WorkHandles handles)
      : Work(-1, real->retrieveOpType()),
        real_(std::move(real)),
        handles_(std::move(handles)) {
    for (const auto& handle : handles_) calls_.push_back(handle->call());
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& call : calls_) call->in_flight().Observe();
    // A catch block would hide where the exception was thrown.
    auto on_throw = c10::make_scope_exit([&] { NoteThrow(timeout); });
    // A wait with a timeout orders later calls only if it succeeds.
    const bool timed = timeout != kNoTimeout;
    if (!timed) AnnounceWait(calls_, /*blocks=*/false, OwnThreadId());
    Waiting waiting(timed || MayBlock() ? calls_ : CallStates(), timed);
    const bool completed = real_->wait(timeout);
    waiting.End();
    on_throw.release();
    if (timed) AnnounceWait(calls_, /*blocks=*/true, OwnThreadId());
    for (const auto& call : calls_)
      completed ? call->Settle(nullptr) : call->NoteAborted();
    return completed;
  }

  bool isCompleted() override {
    if (!real_->isCompleted()) return false;
    if (!calls_.empty() && !calls_[0]->in_flight().ended())
      AnnounceWait(calls_, /*blocks=*/true, OwnThreadId());
    Settle(real_->exception());
    return true;
  }

  void abort() override {
    for (const auto& call : calls_) call->in_flight().Observe();
    real_->abort();
    for (const auto& call : calls_) call->NoteAborted();
  }

  FuturePtr getFuture() override {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    FuturePtr real = real_->getFuture();
    // On a GPU there are no shadows, and our own future would lose its streams.
    if (!real->devices().empty()) {
      future_ = real;
      lock.unlock();
      Settle(nullptr);
      return real;
    }
    future_ = real->createInstance(real->elementType());
    lock.unlock();
    ForwardCompletion(*real, future_, calls_, /*gives_result=*/false);
    return future_;
  }

  FuturePtr getFutureResult() override {
    const FuturePtr real = real_->getFutureResult();
    const FuturePtr own = real->createInstance(real->elementType());
    ForwardCompletion(*real, own, calls_, /*gives_result=*/true);
    return own;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> tensors = real_->result();
    if (std::ranges::all_of(calls_, &CallState::MayQuery)) isCompleted();
    for (const auto& call : calls_) {
      for (at::Tensor& each : tensors) each = call->shadows().Restore(each);
    }
    return tensors;
  }

  // These two order a GPU's stream, which is all that wait() does there.
  void synchronize() override {
    if (IsOf(Family::kNcclOnCpu)) return static_cast<void>(wait(kNoTimeout));
    AnnounceWait(calls_, /*blocks=*/false, OwnThreadId());
    real_->synchronize();
    for (const auto& call : calls_) {
      if (call->on_gpu()) call->Settle(nullptr);
    }
  }
  void blockCurrentStream() override {
    if (IsOf(Family::kNccl) || IsOf(Family::kNcclOnCpu)) return synchronize();
    real_->blockCurrentStream();
    const bool on_gpu = std::ranges::all_of(calls_, &CallState::on_gpu);
    on_gpu ? Settle(nullptr) : static_cast<void>(getFuture());
  }

  bool isSuccess() const override {
    const bool success = real_->isSuccess();
    if (!success) exception();
    return success;
  }

  std::exception_ptr exception() const override {
    std::exception_ptr error = real_->exception();
    if (!error) return nullptr;
    for (const auto& call : calls_) call->NoteErrorReceived(error);
    return error;
  }

  int sourceRank() const override { return real_->sourceRank(); }
  float getDuration() const override { return real_->getDuration(); }
  uint64_t getSequencenumber() const override {
    return real_->getSequencenumber();
  }
#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
  std::chrono::milliseconds getTimeout() const override {
    return real_->getTimeout();
  }
#endif

 private:
  bool IsOf(Family family) const {
    return !calls_.empty() && calls_[0]->family() == family;
  }

  // On NCCL-on-CPU even a send can be queued behind a call that is stuck.
  bool MayBlock() const {
    return !IsOf(Family::kNccl) || WaitBlocksHost(calls_);
  }

  void Settle(const std::exception_ptr& error) {
    for (const auto& call : calls_) call->Settle(error);
  }

  void NoteThrow(std::chrono::milliseconds timeout) {
    if (timeout != kNoTimeout && !real_->isCompleted()) {
      for (const auto& call : calls_) call->NoteTimeout();
      return;
    }
    // A work that wraps others may keep no error of its own.
    std::exception_ptr error = real_->exception();
    if (!error)
      error = std::make_exception_ptr(std::runtime_error("it failed"));
    for (const auto& call : calls_) call->NoteErrorReceived(error);
  }

  const WorkPtr real_;
  const WorkHandles handles_;
  CallStates calls_;
  FuturePtr future_;
};

// NCCL starts threads as it connects.
WorkPtr PassOn(Family family, bool connects,
               absl::FunctionRef<WorkPtr()> pass_on) {
  if (family != Family::kNccl || !connects) return pass_on();
  WorkPtr real;
  NoteThreadsOf(ThreadRole::kBackend, [&] { real = pass_on(); });
  return real;
}

}  // namespace

bool CheckedCalls::RequireSupported(Request& request) {
  const Call& call = request.call;
  if (!request.wrong_peer.empty() &&
      !Has(call.allowed, Kind::kCollectiveMismatch)) {
    Row row = recorder_.RowOf(call);
    row.arguments = call.signature.tensors;
    recorder_.Refuse(call, {.kind = Kind::kCollectiveMismatch,
                            .sentence = request.wrong_peer,
                            .rows = {std::move(row)},
                            .notes = {request.how_to_name_peers}});
  }
  const std::string layout = CheckLayouts(request);
  if (!layout.empty() && !Has(call.allowed, Kind::kStridedTensor)) {
    recorder_.Refuse(
        call,
        {.kind = Kind::kStridedTensor,
         .sentence = "gave a call a tensor whose layout the backend ignores",
         .rows = {recorder_.RowOf(call)},
         .notes = {"it is " + layout,
                   "pass a contiguous() copy, and copy any result back"}});
  }
  return layout.empty();
}

void CheckedCalls::KeepOrderOfCallbacks(Call& call) {
  if (call.side != Side::kCollective) return;
  if (CallbackRun::IsOvertakenOnThisThread()) {
    recorder_.Refuse(
        call,
        {.sentence = "made a collective in a callback that had been blocked, "
                     "so nccl_on_cpu cannot keep NCCL's order",
         .rows = {recorder_.RowOf(call)},
         .notes = {"on NCCL a callback runs at once. Here it runs later on "
                   "another thread, and a later collective has gone ahead",
                   "do not make a collective while you hold a lock that the "
                   "callback of an earlier one needs"}});
  }
  if (!batch_ && !AwaitEarlierCallbacks(call.group))
    call.reordering = Reordering::kOfCallback;
}

void CheckedCalls::RefuseUnorderedPair(const Call& call, const Call& rival) {
  recorder_.Refuse(
      call,
      {.kind = Kind::kCollectiveMismatch,
       .sentence = "made two different calls from threads in no fixed order",
       .rows = {recorder_.RowOf(call), recorder_.RowOf(rival)},
       .notes = {"NCCL ignores tags and pairs calls in their order, so either "
                 "of these could get the other's partner",
                 "make these calls from one thread, or give each thread a "
                 "group of its own"}});
}

void CheckedCalls::Start(CallState& call, Request& request, bool may_complete,
                         bool right_layouts,
                         absl::FunctionRef<WorkPtr()> pass_on) {
  const KindSet allowed = request.call.allowed;
  const bool captured = request.call.signature.captured;
  // A call that the backend refuses on this rank alone must not be counted.
  if (request.likely_refused ||
      (!may_complete && Has(allowed, Kind::kCollectiveMismatch))) {
    if (IsNccl(group_.family)) nccl_.Connect(request);
    call.StartIfTaken(recorder_, request, pass_on);
    if (captured) call.Settle(nullptr);
    return;
  }

  if (captured) PrepareReplays(recorder_, request.call);
  std::optional<CallTurn> turn;
  if (IsNccl(group_.family) && !batch_) {
    // On NCCL a callback runs on the thread that has added it, so it is no
    // rival of that thread.
    turn.emplace(
        recorder_, request.call, group_.member,
        !Has(allowed, Kind::kDeadlock) && !CallbackRun::IsOnThisThread());
    if (const std::optional<Call>& rival = turn->unlike_rival())
      RefuseUnorderedPair(request.call, *rival);
    request.rivals = turn->rivals();
    if (turn->can_swap()) request.call.reordering = Reordering::kByThreads;
  }
  if (IsNccl(group_.family)) nccl_.Connect(request);
  const bool may_block =
      may_complete ||
      (!batch_ && (request.connects ||
                   (request.synchronous &&
                    BlocksIfSynchronous(group_.family, request.call))));
  // A captured call uses its buffers only when its graph is replayed.
  const bool watch =
      right_layouts && !captured && !Has(allowed, Kind::kBufferRace);
  call.Start(recorder_, request, watch, may_block, pass_on);
  if (!captured) return;
  AddToReplays(ObserveCall(request, group_));
  call.Settle(nullptr);
}

WorkPtr CheckedCalls::Run(Request request, bool blocks,
                          absl::FunctionRef<WorkPtr()> pass_on) {
  if (group_.family == Family::kNcclOnCpu) KeepOrderOfCallbacks(request.call);
  const auto call = std::make_shared<CallState>(group_.family);
  if (Injector* const injector = ActiveInjector()) {
    Injector::CallFaults faults = injector->BeforeCall(
        request.call.signature.op, PayloadOf(request) != nullptr);
    request.call.ordinal = faults.call.number;
    if (faults.fail) {
      injector->Fire(*faults.fail);
      const std::exception_ptr error = InjectedError(faults.call.name);
      // The caller never sees a work for such a call, so throw the error.
      if (blocks || batch_ || (IsNccl(group_.family) && request.synchronous))
        std::rethrow_exception(error);
      return FailedWork(error);
    }
    call->ApplyFaults(std::move(faults), request);
  }

  const bool right_layouts = RequireSupported(request);
  // An Allow has let the wrong peer through. No rank can answer the call, so it
  // is not posted.
  if (!request.wrong_peer.empty()) return pass_on();
  // Gloo and NCCL refuse an invalid root too, but do not explain how roots are
  // numbered.
  const auto pass_on_if_rooted = [&] {
    TORCH_CHECK(request.wrong_root.empty(), request.wrong_root, ". ",
                request.how_to_name_peers);
    return PassOn(group_.family, request.connects || request.makes_communicator,
                  pass_on);
  };
  if (IsNccl(group_.family)) nccl_.Place(request, batch_.has_value());
  if (group_.family == Family::kNcclOnCpu) AwaitEarlierUsesOfBuffers(request);

  const bool may_complete = blocks || group_.family == Family::kOther;
  Start(*call, request, may_complete, right_layouts, pass_on_if_rooted);

  const auto handle = std::make_shared<WorkHandle>(call);
  WorkPtr real = call->real();
  if (batch_) {
    batch_->handles.push_back(handle);
    batch_->connects |= request.connects || request.makes_communicator;
    batch_->synchronous = request.synchronous;
    // On NCCL, a wait for the work of a call in a batch waits for nothing.
    if (IsNccl(group_.family)) {
      call->SetWork(nullptr);
      return real;
    }
  } else if (!real || (may_complete && real->isCompleted())) {
    call->Settle(real ? real->exception() : nullptr);
  }
  if (!real) return nullptr;
  return c10::make_intrusive<CheckedWork>(real, WorkHandles{handle});
}

void CheckedCalls::StartBatch() {
  if (!batch_) batch_ = Batch();
}

WorkPtr CheckedCalls::EndBatch(absl::FunctionRef<WorkPtr()> pass_on) {
  Batch batch = std::exchange(batch_, std::nullopt).value_or(Batch());
  CallStates calls;
  for (const auto& handle : batch.handles) calls.push_back(handle->call());
  CallStates awaited;
  if (IsNccl(group_.family) && !calls.empty()) {
    recorder_.Announce(nccl_event::EndBatch{
        OwnThreadId(), calls[0]->in_flight().call().group});
    if (batch.synchronous) AnnounceWait(calls, /*blocks=*/false, OwnThreadId());
    const bool awaits_all =
        batch.synchronous && group_.family == Family::kNcclOnCpu;
    std::ranges::copy_if(
        calls, std::back_inserter(awaited),
        [&](const auto& call) { return awaits_all || call->connects(); });
  }
  auto on_throw = c10::make_scope_exit([&] {
    for (const auto& call : calls) call->NoteAborted();
  });
  Waiting waiting(awaited, /*timed=*/false);
  WorkPtr real = PassOn(group_.family, batch.connects, pass_on);
  waiting.End();
  on_throw.release();
  if (IsNccl(group_.family)) {
    for (const auto& call : calls) call->SetWork(real);
  }
  if (real) {
    return c10::make_intrusive<CheckedWork>(std::move(real),
                                            std::move(batch.handles));
  }
  for (const auto& call : calls) call->Settle(nullptr);
  return nullptr;
}

}  // namespace lockstep::internal::inline groups
