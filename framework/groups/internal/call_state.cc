// GCC misreads the optional device guard with which a future runs callbacks.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "lockstep/groups/internal/call_state.h"

#include <algorithm>
#include <climits>
#include <map>
#include <tuple>
#include <utility>

#include "c10/util/ScopeExit.h"
#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/check/internal/rank/call_turn.h"
#include "lockstep/groups/internal/compute_threads.h"
#include "lockstep/groups/internal/cuda_graphs.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/groups/internal/injected.h"
#include "lockstep/groups/internal/nccl_calls.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline groups {

struct CallState::Listed {
  std::mutex mutex;
  std::map<Key, std::shared_ptr<CallState>> calls;
  // The serial of the last call on a GPU that a stream was made to wait for.
  std::atomic<int64_t> last_synchronized = 0;
};

namespace {

thread_local bool in_backend = false;

WorkPtr PassToBackend(absl::FunctionRef<WorkPtr()> pass_on) {
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(in_backend, true)] { in_backend = outer; });
  return pass_on();
}

bool IsOnGpu(const Request& request, Family family) {
  return family == Family::kNccl ||
         std::ranges::any_of(request.uses, [](const Use& use) {
           return use.tensor->defined() && !use.tensor->is_cpu();
         });
}

CallError Describe(const std::exception_ptr& exception, Family family) {
  CallError error{.exception = exception, .message = "it has no message"};
  try {
    // This rethrow must not count as the program receiving the error.
    const UnseenRethrow unseen;
    std::rethrow_exception(exception);
  } catch (const std::exception& caught) {
    error.message = MessageWithoutStack(caught);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the default message says so.
  }
  // We can recognize a lost peer only in Gloo's error messages. On other
  // backends, any error may mean one.
  error.from_a_peer = family != Family::kGloo ||
                      MentionsLostConnection(error.message) ||
                      MentionsTimeout(error.message);
  return error;
}

}  // namespace

CallState::Key CallState::key() const {
  const Call& call = in_flight_->call();
  return {call.group, call.stream, call.serial};
}

CallStates CallState::ListedBetween(const Key& first, const Key& end) {
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  CallStates found;
  for (auto entry = listed.calls.lower_bound(first);
       entry != listed.calls.end() && entry->first < end; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

void CallState::TakeFacts(const Request& request) {
  on_gpu_ = IsOnGpu(request, family_);
  connects_ = request.connects;
}

void CallState::ApplyFaults(Injector::CallFaults faults,
                            const Request& request) {
  faults_ = std::move(faults);
  if (!faults_.corrupt) return;
  const Use& payload = *PayloadOf(request);
  // Only the root of a reduce gets a meaningful output, so for a reduce we
  // corrupt the input.
  if (payload.written && request.call.signature.op != "reduce") {
    to_corrupt_ = *payload.tensor;
    return;
  }
  if (!payload.written) *payload.tensor = payload.tensor->clone();
  FlipABit(*payload.tensor, ActiveInjector()->injection_plan().seed);
  ActiveInjector()->Fire(*std::exchange(faults_.corrupt, std::nullopt));
}

bool CallState::MayQuery() const {
  return !in_flight_->call().signature.captured &&
         !(on_gpu_ && IsCapturingGraph());
}

// The backend's own threads work on a buffer that has no shadow, so only the
// thread that made the call can be blamed. On a GPU, a wait for the device or
// for any later call may have put the call before the use.
InFlightCall::RaceTest CallState::MakeRaceTest() {
  return [weak = weak_from_this(), caller = OwnThreadId()] {
    const std::shared_ptr<CallState> call = weak.lock();
    if (!call || OwnThreadId() != caller || in_backend || !call->real_)
      return false;
    return !call->on_gpu_ ||
           (call->family_ != Family::kOther && !call->in_flight_->observed() &&
            ProcessLocal<Listed>().last_synchronized <
                call->in_flight_->call().serial &&
            call->MayQuery() && !call->real_->isCompleted());
  };
}

void CallState::Start(Recorder& recorder, const Request& request, bool watch,
                      bool may_block, absl::FunctionRef<WorkPtr()> pass_on) {
  TakeFacts(request);
  std::vector<Buffer> buffers;
  if (watch) buffers = shadows_.Replace(request.uses);
  if (!buffers.empty()) watch_.emplace();
  in_flight_ = InFlightCall::Start(recorder, request.call, std::move(buffers),
                                   MakeRaceTest());
  if (request.in_both_modes) in_flight_->NoteBothModes();
  if (IsNccl(family_)) AnnounceCall(*this, request);
  // Real NCCL may block in any call. NCCL-on-CPU ends the turn by itself.
  if (family_ == Family::kNccl) CallTurn::End();

  // A catch block would hide where the exception was thrown.
  auto on_throw = c10::make_scope_exit([&] {
    in_flight_->Fail();
    if (IsNccl(family_))
      recorder.Announce(nccl_event::Withdraw{in_flight_->call().serial});
    NoteCallRefused();
  });
  const Waiting waiting(
      may_block ? CallStates{shared_from_this()} : CallStates(),
      /*timed=*/false);
  real_ = PassToBackend(pass_on);
  on_throw.release();
  List();
}

void CallState::StartIfTaken(Recorder& recorder, const Request& request,
                             absl::FunctionRef<WorkPtr()> pass_on) {
  TakeFacts(request);
  auto on_throw = c10::make_scope_exit(NoteCallRefused);
  real_ = PassToBackend(pass_on);
  on_throw.release();
  in_flight_ = InFlightCall::Start(recorder, request.call);
  if (IsNccl(family_)) AnnounceCall(*this, request);
  List();
}

void CallState::List() {
  SettleOldSends();
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  listed.calls.emplace(key(), shared_from_this());
}

void CallState::Unlist() {
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  listed.calls.erase(key());
}

CallStates CallState::OfGroup(uint64_t group) {
  return ListedBetween({group, kGroupStream, 0}, {group, INT_MAX, 0});
}

CallStates CallState::All() {
  return ListedBetween({0, kGroupStream, 0}, {UINT64_MAX, INT_MAX, 0});
}

std::shared_ptr<CallState> CallState::Find(uint64_t group, int stream,
                                           int64_t serial) {
  const CallStates found =
      ListedBetween({group, stream, serial}, {group, stream, serial + 1});
  return found.empty() ? nullptr : found[0];
}

void CallState::NoteFuture(std::function<void()> complete_now) {
  has_future_ = true;
  in_flight_->ObserveByFuture();
  const std::scoped_lock lock(mutex_);
  if (complete_now) complete_future_ = std::move(complete_now);
}

void CallState::NoteFutureCompleted() { Unlist(); }

void CallState::NoteEnded() {
  if (!has_future_) Unlist();
  StopWatching();
}

void CallState::StopWatching() {
  const std::scoped_lock lock(mutex_);
  watch_.reset();
}

void CallState::Settle(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  const std::function<void()> complete_future = complete_future_;
  lock.unlock();
  if (complete_future) complete_future();
  SettleForFuture(error);
}

void CallState::SettleForFuture(const std::exception_ptr& error) {
  error ? Fail(error) : Succeed();
}

bool CallState::IsCollectiveOnGloosCpu() const {
  return family_ == Family::kGloo && !on_gpu_ && real_ &&
         in_flight_->call().side == Side::kCollective;
}

// Gloo's barrier waits for the earlier collectives of its group, and fails with
// the first of them that has failed. So a barrier settles those calls too. The
// work of a reduce-scatter never reports that it is completed. The work of the
// flat forms copies the result in wait(), so those stay in flight.
void CallState::SettleEarlierCollectives(bool all_succeeded) const {
  const Call& barrier = in_flight_->call();
  if (family_ != Family::kGloo || barrier.signature.op != "barrier") return;
  for (const auto& call :
       ListedBetween({barrier.group, barrier.stream, 0}, key())) {
    if (!call->IsCollectiveOnGloosCpu()) continue;
    if (call->real_->isCompleted()) {
      call->Settle(call->real_->exception());
    } else if (all_succeeded &&
               call->in_flight_->call().signature.op == "reduce_scatter") {
      call->Settle(nullptr);
    }
  }
}

// On NCCL a call ends after the earlier ones on its stream. They are settled
// from the first on, so this recurses only once. Their futures complete by
// themselves, as a callback of one may wait for this call.
void CallState::SettleEarlierOnStream() const {
  if (!IsNccl(family_)) return;
  const Call& own = in_flight_->call();
  for (const auto& call : ListedBetween({own.group, own.stream, 0}, key())) {
    // A call that has ended stays listed while its future's callbacks run.
    if (call->in_flight_->ended() || !call->real_) continue;
    // This blocks only if our own call was posted after it was queued, and
    // another thread's call came in between.
    if (family_ == Family::kNcclOnCpu) call->real_->synchronize();
    call->SettleForFuture(call->real_->exception());
  }
}

// On NCCL a send need not be waited for, so a program that only sends would
// keep all its tensors listed.
void CallState::SettleOldSends() const {
  constexpr int64_t kCallsWatched = 64;
  const Call& own = in_flight_->call();
  if (!IsNccl(family_)) return;
  auto& listed = ProcessLocal<Listed>();
  while (true) {
    std::unique_lock lock(listed.mutex);
    const auto oldest = listed.calls.lower_bound({own.group, own.stream, 0});
    if (oldest == listed.calls.end() ||
        oldest->first >=
            Key(own.group, own.stream, own.serial - kCallsWatched)) {
      return;
    }
    const std::shared_ptr<CallState> call = oldest->second;
    lock.unlock();
    const InFlightCall& sent = *call->in_flight_;
    if (sent.call().side != Side::kSend || !sent.dropped() || sent.ended() ||
        !call->real_ || !call->MayQuery() || !call->real_->isCompleted()) {
      return;
    }
    call->Settle(call->real_->exception());
  }
}

// A failure or a timeout aborts the communicator on NCCL.
void CallState::GiveUpGroup() const {
  if (IsNccl(family_))
    in_flight_->recorder().Announce(
        nccl_event::GiveUp{in_flight_->call().group});
}

void CallState::Succeed() {
  const Call& call = in_flight_->call();
  if (in_flight_->ended()) return;
  SettleEarlierCollectives(/*all_succeeded=*/true);
  SettleEarlierOnStream();
  if (on_gpu_) {
    auto& last = ProcessLocal<Listed>().last_synchronized;
    last = std::max<int64_t>(last, call.serial);
  }
  if (!in_flight_->Complete()) return;
  NoteEnded();
  shadows_.Release();
  if (call.side == Side::kReceive && call.peer == kAnyRank && real_)
    in_flight_->recorder().NoteSource(call, real_->sourceRank());

  Injector* const injector = ActiveInjector();
  if (injector == nullptr) return;
  if (faults_.corrupt) {
    // Wait first, because the call may still be running and would overwrite the
    // flipped bit.
    if (on_gpu_ && real_) real_->wait();
    FlipABit(to_corrupt_, injector->injection_plan().seed);
    injector->Fire(*faults_.corrupt);
  }
  injector->AfterCall(faults_.call);
}

void CallState::Fail(const std::exception_ptr& error) {
  if (!in_flight_->Fail()) return;
  NoteEnded();
  GiveUpGroup();
  if (!error) return;
  SettleEarlierCollectives(/*all_succeeded=*/false);
  NoteCallError(*in_flight_, Describe(error, family_));
  if (error_ignored_) ForgetCallError(*in_flight_);
}

void CallState::IgnoreError() {
  error_ignored_ = true;
  ForgetCallError(*in_flight_);
}

void CallState::NoteErrorReceived(const std::exception_ptr& error) {
  error_ignored_ = true;
  Settle(error);
  internal::NoteErrorReceived(*in_flight_, Describe(error, family_));
}

void CallState::NoteTimeout() {
  GiveUpGroup();
  error_ignored_ = true;
  in_flight_->recorder().AllowUnanswered(in_flight_->call());
  internal::NoteErrorReceived(*in_flight_, {});
}

void CallState::NoteAborted() {
  IgnoreError();
  Fail(nullptr);
}

void CallState::NoteBackendAborted() {
  IgnoreError();
  in_flight_->Abandon();
}

// Settles the call as soon as the backend completes it, so that the result
// arrives as it would without the checker. Returns false if the call has no
// future.
bool CallState::SettleByItself() {
  if (!real_ || in_flight_->call().side != Side::kCollective) return false;
  try {
    real_->getFuture()->addCallback(
        [call = shared_from_this()](c10::ivalue::Future& done) {
          call->Settle(done.exception_ptr());
        });
    return true;
  } catch (const c10::Error& /*has_no_future*/) {
    return false;
  }
}

void CallState::NoteDropped() {
  Recorder& recorder = in_flight_->recorder();
  const bool unwinding = std::uncaught_exceptions() > 0;
  // After a call has failed or a peer was lost, a program may stop waiting for
  // its other calls.
  const bool after_a_failure =
      unwinding ? recorder.plans_faults() || ReceivedErrorSince(*in_flight_)
                : recorder.plans_faults() && ReceivedErrorSince(*in_flight_);
  if (after_a_failure) IgnoreError();
  if (in_flight_->ended()) return;

  if (has_future_ && !after_a_failure) return;
  // If a call was observed but has not ended, it was aborted or its wait timed
  // out.
  const bool given_up = after_a_failure || in_flight_->observed();
  if (!given_up && !in_flight_->Allowed(Kind::kUnwaitedWork))
    return in_flight_->Drop(/*may_complete_it=*/IsNccl(family_) ||
                            IsCollectiveOnGloosCpu());

  IgnoreError();
  given_up ? in_flight_->Abandon() : in_flight_->Observe();
  if (given_up) recorder.AllowUnanswered(in_flight_->call());
  if (has_future_ || SettleByItself()) return;
  if (given_up) return Fail(nullptr);
  // A send that may be dropped stays listed, so that its receive can still
  // complete.
  in_flight_->Abandon();
  StopWatching();
}

Waiting::Waiting(const CallStates& calls, bool timed) {
  Begin(calls, [&](const Call& call) {
    return recorder_->BeginWait(call, OwnThreadId(), timed);
  });
  if (!waits_.empty()) for_peer_.emplace();
}

Waiting::Waiting(const CallStates& calls, const c10::ivalue::Future& future) {
  const auto address = reinterpret_cast<uintptr_t>(&future);
  const AddressRange range{address, address + sizeof(future)};
  Begin(calls,
        [&](const Call& call) { return recorder_->BeginWait(call, range); });
  // Only NCCL-on-CPU waits for callbacks.
  if (!waits_.empty() && calls[0]->family() == Family::kNcclOnCpu)
    for_peer_.emplace(range);
}

void Waiting::Begin(const CallStates& calls,
                    absl::FunctionRef<SharedCallTable::Id(const Call&)> post) {
  for (const auto& call : calls) {
    const InFlightCall& in_flight = call->in_flight();
    if (in_flight.ended()) continue;
    recorder_ = &in_flight.recorder();
    NoteComputeThreads();
    waits_.push_back(post(in_flight.call()));
  }
}

void Waiting::End() {
  for (const SharedCallTable::Id wait : std::exchange(waits_, {}))
    recorder_->Remove(wait);
  for_peer_.reset();
}

}  // namespace lockstep::internal::inline groups
