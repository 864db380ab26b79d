// GCC misreads the optional device guard with which a future runs callbacks.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "lockstep/groups/internal/call_state.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "c10/util/ScopeExit.h"
#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/groups/internal/compute_threads.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/groups/internal/injected.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline groups {
namespace {

// The group, whether it is a send or a receive, and the serial.
using Key = std::tuple<uint64_t, bool, int64_t>;

Key KeyOf(const Call& call) {
  return {call.group, call.side != Side::kCollective, call.serial};
}

struct Listed {
  std::mutex mutex;
  std::map<Key, std::shared_ptr<CallState>> calls;
  // The serial of the last call on a GPU that a stream was made to wait for.
  std::atomic<int64_t> last_synchronized = 0;
};

CallStates ListedBetween(const Key& first, const Key& end) {
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  CallStates found;
  for (auto entry = listed.calls.lower_bound(first);
       entry != listed.calls.end() && entry->first < end; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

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
    // This throw is not the program's receipt of the error.
    const UnseenRethrow unseen;
    std::rethrow_exception(exception);
  } catch (const std::exception& caught) {
    error.message = MessageWithoutStack(caught);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the default message says so.
  }
  // We know only Gloo's words for a peer that is gone or silent.
  error.from_a_peer = family != Family::kGloo ||
                      TellsOfLostConnection(error.message) ||
                      TellsOfTimeout(error.message);
  return error;
}

}  // namespace

void CallState::TakeOrders(Injector::Orders orders, const Request& request) {
  orders_ = std::move(orders);
  if (!orders_.corrupt) return;
  const Use& payload = *PayloadOf(request);
  // Most ranks of a reduce get only scraps back.
  if (payload.written && request.call.signature.op != "reduce") {
    to_corrupt_ = *payload.tensor;
    return;
  }
  if (!payload.written) *payload.tensor = payload.tensor->clone();
  FlipABit(*payload.tensor, ActiveInjector()->injection_plan().seed);
  ActiveInjector()->Fire(*std::exchange(orders_.corrupt, std::nullopt));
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
           (call->family_ != Family::kOther && !call->flight_->observed() &&
            ProcessLocal<Listed>().last_synchronized <
                call->flight_->call().serial &&
            !call->real_->isCompleted());
  };
}

void CallState::Start(Recorder& recorder, const Request& request, bool watch,
                      bool may_block, absl::FunctionRef<WorkPtr()> pass_on) {
  on_gpu_ = IsOnGpu(request, family_);
  std::vector<Buffer> buffers;
  if (watch) buffers = shadows_.Replace(request.uses);
  if (!buffers.empty()) watch_.emplace();
  flight_ = InFlightCall::Start(recorder, request.call, std::move(buffers),
                                MakeRaceTest());

  // Not a catch, which would hide where the exception came from.
  auto on_throw = c10::make_scope_exit([&] {
    flight_->Fail();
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
  on_gpu_ = IsOnGpu(request, family_);
  auto on_throw = c10::make_scope_exit(NoteCallRefused);
  real_ = PassToBackend(pass_on);
  on_throw.release();
  flight_ = InFlightCall::Start(recorder, request.call);
  List();
}

void CallState::List() {
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  listed.calls.emplace(KeyOf(flight_->call()), shared_from_this());
}

void CallState::Unlist() {
  auto& listed = ProcessLocal<Listed>();
  const std::scoped_lock lock(listed.mutex);
  listed.calls.erase(KeyOf(flight_->call()));
}

CallStates CallState::OfGroup(uint64_t group) {
  return ListedBetween({group, false, 0}, {group, true, INT64_MAX});
}

void CallState::NoteFuture(std::function<void()> complete_now) {
  has_future_ = true;
  flight_->ObserveByFuture();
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
         flight_->call().side == Side::kCollective;
}

// Gloo's barrier waits for the earlier collectives of its group, and fails with
// the first that has failed. The work of a reduce-scatter never reads as
// completed. That of the flat forms copies the result in wait(), and so stays
// in flight.
void CallState::SettleEarlierCollectives(bool all_succeeded) const {
  const Call& barrier = flight_->call();
  if (family_ != Family::kGloo || barrier.signature.op != "barrier") return;
  for (const auto& call :
       ListedBetween({barrier.group, false, 0}, KeyOf(barrier))) {
    if (!call->IsCollectiveOnGloosCpu()) continue;
    if (call->real_->isCompleted()) {
      call->Settle(call->real_->exception());
    } else if (all_succeeded &&
               call->flight_->call().signature.op == "reduce_scatter") {
      call->Settle(nullptr);
    }
  }
}

void CallState::Succeed() {
  const Call& call = flight_->call();
  if (flight_->ended()) return;
  SettleEarlierCollectives(/*all_succeeded=*/true);
  if (on_gpu_) {
    auto& last = ProcessLocal<Listed>().last_synchronized;
    last = std::max<int64_t>(last, call.serial);
  }
  if (!flight_->Complete()) return;
  NoteEnded();
  shadows_.Release();
  if (call.side == Side::kReceive && call.peer == kAnyRank && real_)
    flight_->recorder().NoteSource(call, real_->sourceRank());

  Injector* const injector = ActiveInjector();
  if (injector == nullptr) return;
  if (orders_.corrupt) {
    // Otherwise the call, which may still be running, would write over it.
    if (on_gpu_ && real_) real_->wait();
    FlipABit(to_corrupt_, injector->injection_plan().seed);
    injector->Fire(*orders_.corrupt);
  }
  injector->AfterCall(orders_.call);
}

void CallState::Fail(const std::exception_ptr& error) {
  if (!flight_->Fail()) return;
  NoteEnded();
  if (!error) return;
  SettleEarlierCollectives(/*all_succeeded=*/false);
  NoteCallError(*flight_, Describe(error, family_));
  if (forgiven_) ForgetCallError(*flight_);
}

void CallState::Forgive() {
  forgiven_ = true;
  ForgetCallError(*flight_);
}

void CallState::NoteErrorReceived(const std::exception_ptr& error) {
  forgiven_ = true;
  Settle(error);
  internal::NoteErrorReceived(*flight_, Describe(error, family_));
}

void CallState::NoteTimeout() {
  forgiven_ = true;
  flight_->recorder().Excuse(flight_->call());
  internal::NoteErrorReceived(*flight_, {});
}

void CallState::NoteAborted() {
  Forgive();
  Fail(nullptr);
}

void CallState::NoteBackendAborted() {
  Forgive();
  flight_->Abandon();
}

// The result then arrives as it would without the checker.
bool CallState::SettleByItself() {
  if (!real_ || flight_->call().side != Side::kCollective) return false;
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
  Recorder& recorder = flight_->recorder();
  const bool unwinding = std::uncaught_exceptions() > 0;
  // A program that has lost a call or a peer is right to wait for no more.
  const bool after_a_failure =
      unwinding ? recorder.plans_faults() || ReceivedErrorSince(*flight_)
                : recorder.plans_faults() && ReceivedErrorSince(*flight_);
  if (after_a_failure) Forgive();
  if (flight_->ended()) return;

  if (has_future_ && !after_a_failure) return;
  // One that was observed and has not ended was aborted, or its wait timed out.
  const bool given_up = after_a_failure || flight_->observed();
  if (!given_up && !flight_->Allowed(Kind::kUnwaitedWork))
    return flight_->Drop(/*may_complete_it=*/IsCollectiveOnGloosCpu());

  Forgive();
  given_up ? flight_->Abandon() : flight_->Observe();
  if (given_up) recorder.Excuse(flight_->call());
  if (has_future_ || SettleByItself()) return;
  if (given_up) return Fail(nullptr);
  // A send that is allowed to be dropped stays listed, to meet its receive.
  flight_->Abandon();
  StopWatching();
}

Waiting::Waiting(const CallStates& calls, bool timed) {
  Begin(calls, [&](const Call& call) {
    return recorder_->BeginWait(call, OwnThreadId(), timed);
  });
}

Waiting::Waiting(const CallStates& calls, const c10::ivalue::Future& future) {
  const auto address = reinterpret_cast<uintptr_t>(&future);
  Begin(calls, [&](const Call& call) {
    return recorder_->BeginWait(call, {address, address + sizeof(future)});
  });
}

void Waiting::Begin(const CallStates& calls,
                    absl::FunctionRef<SharedCallTable::Id(const Call&)> post) {
  for (const auto& call : calls) {
    const InFlightCall& flight = call->flight();
    if (flight.ended()) continue;
    recorder_ = &flight.recorder();
    NoteComputeThreads();
    waits_.push_back(post(flight.call()));
  }
}

void Waiting::End() {
  for (const SharedCallTable::Id wait : std::exchange(waits_, {}))
    recorder_->Remove(wait);
}

}  // namespace lockstep::internal::inline groups
