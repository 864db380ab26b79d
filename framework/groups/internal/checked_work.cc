#include "lockstep/groups/internal/checked_work.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "c10/util/ScopeExit.h"
#include "lockstep/check/flight.h"
#include "lockstep/check/scopes.h"
#include "lockstep/check/thread_watch.h"
#include "lockstep/faults/injector.h"
#include "lockstep/groups/compute_threads.h"
#include "lockstep/groups/internal/injected.h"
#include "lockstep/groups/internal/layouts.h"
#include "lockstep/groups/internal/shadows.h"
#include "lockstep/groups/internal/thread_name.h"
#include "lockstep/groups/torch_version.h"
#include "lockstep/process/own_ids.h"

namespace lockstep::internal {
namespace {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// Outlives its claim while a future is to complete.
struct Pending {
  // The backend has completed the call without an error.
  void Land() {
    if (!flight->Land()) return;
    shadows.PassOnVersions();
    const Call& call = flight->call();
    if (call.side == Side::kReceive && call.peer == kAnyRank && real) {
      flight->recorder().NoteSource(call, real->sourceRank());
    }
    Injector* const injector = ActiveInjector();
    if (injector == nullptr) return;
    if (orders.corrupt) {
      // Otherwise the call, which may still be running, would write over it.
      if (on_gpu && real) real->wait();
      FlipABit(to_corrupt, injector->script().seed);
      injector->Fire(*orders.corrupt);
    }
    injector->AfterCall(orders.call);
  }

  Shadows shadows;
  std::optional<Flight> flight;
  WorkPtr real;
  Injector::Orders orders;
  at::Tensor to_corrupt;  // As it lands.
  bool on_gpu = false;
  std::atomic<bool> has_future = false;
};

using PendingPtr = std::shared_ptr<Pending>;

// Corrupts what the call sends now, or leaves its result for Land().
void Corrupt(const Request& request, const Use& payload,
             const Injector& injector, Pending& pending) {
  // Most ranks of a reduce get only scraps back.
  if (payload.written && request.call.signature.op != "reduce") {
    pending.to_corrupt = *payload.tensor;
    return;
  }
  if (!payload.written) *payload.tensor = payload.tensor->clone();
  FlipABit(*payload.tensor, injector.script().seed);
  if (const auto cue = std::exchange(pending.orders.corrupt, std::nullopt))
    injector.Fire(*cue);
}

// Gloo would forget a send whose work is destroyed, and its peer would hang.
void KeepForEver(PendingPtr pending) {
  static std::mutex mutex;
  static absl::NoDestructor<std::vector<PendingPtr>> kept;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(pending));
}

// Shows on the board while it lives.
class Waiting {
 public:
  Waiting(const std::vector<PendingPtr>& calls, int thread, bool timed) {
    for (const PendingPtr& pending : calls) {
      const Flight& flight = *pending->flight;
      if (flight.ended()) continue;
      recorder_ = &flight.recorder();
      NoteComputeThreads();
      waits_.push_back(recorder_->BeginWait(flight.call(), thread, timed));
    }
  }
  Waiting(const Waiting&) = delete;
  ~Waiting() { End(); }

  void End() {
    for (const Board::Id wait : std::exchange(waits_, {})) {
      recorder_->EndWait(wait);
    }
  }

 private:
  Recorder* recorder_ = nullptr;
  std::vector<Board::Id> waits_;
};

// Makes a thread a user's while it runs a future's callbacks. Their calls have
// the same label on whichever thread that is, and threads that they start do
// not inherit the name of Gloo's.
class InCallback {
 public:
  explicit InCallback(std::string label)
      : outer_label_(std::exchange(LabelNow(), std::move(label))) {
    if (CurrentThreadName() == kGlooWorker) name_.emplace("future_callback");
  }
  InCallback(const InCallback&) = delete;
  ~InCallback() { LabelNow() = std::move(outer_label_); }

 private:
  std::string outer_label_;
  std::optional<ScopedThreadName> name_;
};

void Settle(const std::vector<PendingPtr>& calls, bool succeeded) {
  for (const PendingPtr& pending : calls) {
    succeeded ? pending->Land() : pending->flight->Fail();
  }
}

}  // namespace

class Claim {
 public:
  explicit Claim(PendingPtr pending) : pending_(std::move(pending)) {}
  Claim(const Claim&) = delete;
  ~Claim() {
    // In a fork of the rank, the call is not ours.
    if (ActiveRecorder() == nullptr) {
      KeepForEver(pending_);
    } else if (!pending_->has_future) {
      Drop();
    }
  }

  const PendingPtr& pending() const { return pending_; }

 private:
  void Drop() {
    Flight& flight = *pending_->flight;
    if (!flight.ended() && flight.Allowed(Kind::kUnwaitedWork) &&
        LandsByItself()) {
      return flight.Observe();
    }
    if (flight.Drop()) KeepForEver(pending_);
  }

  // As it would without the checker.
  bool LandsByItself() {
    if (!pending_->real || pending_->flight->call().side != Side::kCollective)
      return false;
    try {
      pending_->real->getFuture()->addCallback(
          [pending = pending_](c10::ivalue::Future& done) {
            Settle({pending}, !done.hasError());
          });
      return true;
    } catch (const c10::Error& /*has_no_future*/) {
      return false;
    }
  }

  const PendingPtr pending_;
};

namespace {

class CheckedWork final : public c10d::Work {
 public:
  CheckedWork(WorkPtr real, Claims claims)
      : Work(-1, real->retrieveOpType()),
        real_(std::move(real)),
        claims_(std::move(claims)) {
    for (const auto& claim : claims_) calls_.push_back(claim->pending());
  }

  bool wait(std::chrono::milliseconds timeout) override {
    Observe();
    // Not a catch, which would hide where the exception came from.
    auto on_throw = c10::make_scope_exit([&] {
      // After a timeout the call may still be on its way.
      if (real_->isCompleted()) Settle(calls_, /*succeeded=*/false);
      for (const PendingPtr& pending : calls_) {
        pending->flight->recorder().NoteTrouble(pending->flight->call().group);
      }
    });
    Waiting waiting(calls_, OwnThreadId(), timeout != kNoTimeout);
    const bool completed = real_->wait(timeout);
    waiting.End();
    on_throw.release();
    Settle(calls_, completed);
    return completed;
  }

  bool isCompleted() override {
    if (!real_->isCompleted()) return false;
    Settle(calls_, real_->exception() == nullptr);
    return true;
  }

  void abort() override {
    Observe();
    real_->abort();
    Settle(calls_, /*succeeded=*/false);
  }

  FuturePtr getFuture() override {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    const FuturePtr real = real_->getFuture();
    Observe();
    // On a GPU there are no shadows, and our own future would lose its streams.
    if (!real->devices().empty()) {
      Settle(calls_, /*succeeded=*/true);
      return future_ = real;
    }
    future_ = real->createInstance(real->elementType());
    lock.unlock();
    Follow(*real, future_);
    return future_;
  }

  FuturePtr getFutureResult() override {
    const FuturePtr real = real_->getFutureResult();
    const FuturePtr own = real->createInstance(real->elementType());
    Observe();
    Follow(*real, own);
    return own;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> tensors = real_->result();
    isCompleted();
    for (const PendingPtr& pending : calls_) {
      for (at::Tensor& each : tensors) each = pending->shadows.Restore(each);
    }
    return tensors;
  }

  // These two order a GPU's stream, which is all that wait() does there.
  void synchronize() override {
    real_->synchronize();
    for (const PendingPtr& pending : calls_) {
      if (pending->on_gpu) pending->Land();
    }
  }
  void blockCurrentStream() override {
    real_->blockCurrentStream();
    const bool on_gpu = std::ranges::all_of(calls_, &Pending::on_gpu);
    on_gpu ? Settle(calls_, /*succeeded=*/true)
           : static_cast<void>(getFuture());
  }

  bool isSuccess() const override { return real_->isSuccess(); }
  std::exception_ptr exception() const override { return real_->exception(); }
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
  void Observe() {
    for (const PendingPtr& pending : calls_) pending->flight->Observe();
  }

  // The wait lasts until the callbacks of `own` have run, as they may make
  // calls.
  void Follow(c10::ivalue::Future& real, const FuturePtr& own) {
    for (const PendingPtr& pending : calls_) pending->has_future = true;
    real.addCallback([calls = calls_, own, label = LabelNow(),
                      waiting = std::make_shared<Waiting>(calls_, 0, false)](
                         c10::ivalue::Future& done) {
      const auto end = c10::make_scope_exit([&] { waiting->End(); });
      const InCallback in_callback(label);
      c10::IValue value;
      try {
        Settle(calls, !done.hasError());
        value = done.value();
        for (const PendingPtr& each : calls)
          value = each->shadows.Restore(value);
      } catch (...) {
        return own->setError(std::current_exception());
      }
      own->markCompleted(std::move(value));
    });
  }

  const WorkPtr real_;
  const Claims claims_;
  std::vector<PendingPtr> calls_;
  FuturePtr future_;
};

}  // namespace

WorkPtr CheckedCalls::Run(Request request, bool blocks,
                          absl::FunctionRef<WorkPtr()> pass_on) {
  const auto pending = std::make_shared<Pending>();
  if (Injector* const injector = ActiveInjector()) {
    const Use* const payload = PayloadOf(request);
    const Injector::Orders& orders = pending->orders =
        injector->BeforeCall(request.call.signature.op, payload != nullptr);
    request.call.ordinal = orders.call.number;
    if (orders.fail) {
      injector->Fire(*orders.fail);
      const std::exception_ptr error = InjectedError(orders.call.name);
      // Nobody would look at the work of these.
      if (blocks || batch_) std::rethrow_exception(error);
      return FailedWork(error);
    }
    if (orders.corrupt) Corrupt(request, *payload, *injector, *pending);
  }

  const bool may_block = blocks || family_ == Family::kOther;
  const std::string layout = CheckLayouts(request);
  if (!layout.empty() && !Has(request.call.allowed, Kind::kStridedTensor)) {
    recorder_.Refuse(
        request.call,
        {.kind = Kind::kStridedTensor,
         .sentence = "gave a call a tensor whose layout the backend ignores",
         .rows = {recorder_.RowOf(request.call)},
         .notes = {"it is " + layout,
                   "pass a contiguous() copy, and copy any result back"}});
  }

  pending->on_gpu = family_ == Family::kNccl ||
                    std::ranges::any_of(request.uses, [](const Use& use) {
                      return use.tensor->defined() && !use.tensor->is_cpu();
                    });
  // A call that the backend refuses on this rank alone must not be counted.
  if (request.doubtful ||
      (!may_block && Has(request.call.allowed, Kind::kCollectiveMismatch))) {
    pending->real = pass_on();
    // Nobody can answer a call to a rank that does not exist.
    if (request.doubtful && request.call.peer == kAnyRank &&
        request.call.signature.op != "recvAnysource") {
      return pending->real;
    }
    pending->flight.emplace(recorder_, request.call, std::vector<Buffer>());
  } else {
    pending->flight.emplace(
        recorder_, request.call,
        !layout.empty() || Has(request.call.allowed, Kind::kBufferRace)
            ? std::vector<Buffer>()
            : pending->shadows.Replace(request.uses));
    auto on_throw = c10::make_scope_exit([&] { pending->flight->Fail(); });
    const Waiting waiting(
        may_block ? std::vector{pending} : std::vector<PendingPtr>(),
        OwnThreadId(),
        /*timed=*/false);
    pending->real = pass_on();
    on_throw.release();
  }

  const auto claim = std::make_shared<Claim>(pending);
  const WorkPtr& real = pending->real;
  Remember(claim);
  if (batch_) {
    batch_->push_back(claim);
  } else if (!real || (may_block && real->isCompleted())) {
    Settle({pending}, !real || real->exception() == nullptr);
  }
  if (!real) return nullptr;
  return c10::make_intrusive<CheckedWork>(real, Claims{claim});
}

void CheckedCalls::Remember(const std::shared_ptr<Claim>& claim) {
  const std::scoped_lock lock(mutex_);
  if (claims_.size() == claims_.capacity()) {
    std::erase_if(claims_, [](const auto& each) { return each.expired(); });
    claims_.reserve(2 * claims_.size());
  }
  claims_.push_back(claim);
}

Claims CheckedCalls::Remembered() {
  const std::scoped_lock lock(mutex_);
  Claims claims;
  for (const auto& each : claims_) {
    if (auto claim = each.lock()) claims.push_back(std::move(claim));
  }
  return claims;
}

void CheckedCalls::ObserveAll() {
  for (const auto& claim : Remembered()) claim->pending()->flight->Observe();
}

void CheckedCalls::LandAll() {
  for (const auto& claim : Remembered()) claim->pending()->Land();
}

void CheckedCalls::StartBatch() {
  if (!batch_) batch_.emplace();
}

WorkPtr CheckedCalls::EndBatch(WorkPtr real) {
  Claims claims = std::exchange(batch_, std::nullopt).value_or(Claims());
  if (real) {
    return c10::make_intrusive<CheckedWork>(std::move(real), std::move(claims));
  }
  for (const auto& claim : claims) claim->pending()->Land();
  return nullptr;
}

}  // namespace lockstep::internal
