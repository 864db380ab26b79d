// GCC misreads the optional device guard with which a future runs callbacks.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "lockstep/groups/internal/checked_future.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "c10/util/ScopeExit.h"
#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/check/internal/rank/callback_run.h"
#include "lockstep/check/internal/rank/finish.h"
#include "lockstep/check/internal/rank/hold_budget.h"
#include "lockstep/check/internal/rank/thread_roles.h"
#include "lockstep/check/scopes.h"
#include "lockstep/groups/internal/nccl_calls.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline groups {

using Future = c10::ivalue::Future;

// Whether a thread waits for a future that is not complete.
bool HasWaiter(Future& future);
bool HasCallback(Future& future);

// A condition variable counts its waiters, so the first changes its bytes.
static bool WasWaitedOn(const void* condition) {
  static constexpr pthread_cond_t kUnused = PTHREAD_COND_INITIALIZER;
  return std::memcmp(condition, static_cast<const void*>(&kUnused),
                     sizeof(kUnused)) != 0;
}

// An explicit instantiation may name private members. A release of LibTorch
// that changes one of these fails to compile.
template <auto kMutex, auto kFinished, auto kCallbacks>
struct FutureInternals {
  friend bool HasWaiter(Future& future) {
    const std::scoped_lock lock(future.*kMutex);
    return WasWaitedOn((future.*kFinished).native_handle());
  }

  friend bool HasCallback(Future& future) {
    const std::scoped_lock lock(future.*kMutex);
    return !(future.*kCallbacks).empty();
  }
};
template struct FutureInternals<&Future::mutex_, &Future::finished_cv_,
                                &Future::callbacks_>;

namespace {

constexpr absl::Duration kLongestHold = absl::Milliseconds(250);
constexpr absl::Duration kLongestBlockedCallback = absl::Seconds(5);
constexpr absl::Duration kLookInterval = absl::Microseconds(200);

bool IsAwaited(Future& future) {
  return HasWaiter(future) || HasCallback(future);
}

// The future of getFutureResult() has a call's failure as its value.
std::exception_ptr ErrorIn(const c10::IValue& result) {
  const auto is = [&](c10d::WorkResult code) {
    return result.toInt() == static_cast<int64_t>(code);
  };
  if (!result.isInt() || is(c10d::WorkResult::SUCCESS)) return nullptr;
  return std::make_exception_ptr(std::runtime_error(
      is(c10d::WorkResult::TIMEOUT) ? "getFutureResult() says that it timed out"
                                    : "getFutureResult() says that it failed"));
}

class FutureForwarder;

// Futures of collectives on NCCL-on-CPU.
struct TakenFutures {
  std::mutex mutex;
  std::vector<std::weak_ptr<FutureForwarder>> list;
};

thread_local TakenFutures* taken_in_callbacks = nullptr;

// Returns the futures that the calling thread's callbacks have taken, or else
// those that were taken outside of callbacks.
TakenFutures& TakenHere() {
  return taken_in_callbacks != nullptr ? *taken_in_callbacks
                                       : ProcessLocal<TakenFutures>();
}

// Passes the result of the backend's future to the future that the program has.
// If nobody is waiting yet, a helper thread first holds the result back.
class FutureForwarder : public std::enable_shared_from_this<FutureForwarder> {
 public:
  FutureForwarder(FuturePtr own, CallStates calls, bool gives_result)
      : own_(std::move(own)),
        calls_(std::move(calls)),
        gives_result_(gives_result) {}

  void OnRealCompletion(Future& real) {
    {
      const std::scoped_lock lock(mutex_);
      error_ = real.exception_ptr();
      value_ = error_ ? c10::IValue() : real.constValue();
      call_error_ = error_ || !gives_result_ ? error_ : ErrorIn(*value_);
    }
    has_result_ = true;
    if (!gives_result_ && !IsWanted() &&
        ProcessLocal<HoldBudget>().Take(site(), /*rare=*/error_ != nullptr)) {
      std::thread([forwarder = shared_from_this()] {
        forwarder->Hold();
      }).detach();
    } else {
      Complete();
    }
  }

  // Does nothing before the real future has completed. Otherwise the callbacks
  // have run when it returns, unless it is called from one of them.
  void Complete() {
    const std::scoped_lock lock(mutex_);
    if (!value_ || std::exchange(completing_, true)) return;

    // The role tells the supervisor that callbacks are running, which may make
    // further calls. The label is restored so that those calls have the same
    // one on whichever thread they run.
    std::optional<ScopedThreadRole> role(ThreadRole::kCallback);
    run_.Begin();
    waiting_.End();
    const auto end = c10::make_scope_exit(
        [&, outer_label = std::exchange(LabelNow(), label_)] {
          LabelNow() = outer_label;
          for (const auto& call : calls_) call->NoteFutureCompleted();
          run_.End();
          open_.reset();
          role.reset();
        });
    try {
      for (const auto& call : calls_) call->SettleForFuture(call_error_);
      for (const auto& call : calls_) value_ = call->shadows().Restore(*value_);
    } catch (...) {
      return own_->setError(std::current_exception());
    }
    // The thread that waits for a future is nearly always the one that took it.
    if (!call_error_ && HasWaiter(*own_))
      AnnounceWait(calls_, /*blocks=*/gives_result_, taken_by_);
    if (error_ && !IsAwaited(*own_)) {
      for (const auto& call : calls_) NoteFutureUnattended(call->in_flight());
    }
    const InCallbacks in_callbacks;
    // On NCCL, the callbacks of the futures that these callbacks take would run
    // within them.
    TakenFutures taken;
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(taken_in_callbacks, &taken)] {
          taken_in_callbacks = outer;
        });
    error_ ? own_->setError(error_) : own_->markCompleted(*value_);
    if (!calls_.empty())
      AwaitEarlierCallbacks(calls_.front()->in_flight().call().group);
  }

  // Like Complete(), for a thread that has waited for the call. On NCCL the
  // callbacks have run long before, so they may need a lock that it holds now.
  void CompleteForWait() {
    if (calls_.front()->family() != Family::kNcclOnCpu) return Complete();
    // These callbacks may be waiting for the ones that run on this thread.
    if (!has_result_ || (CallbackRun::IsOnThisThread() && own_->completed()))
      return;
    if (!HasCallback(*own_) && !own_->completed()) return Complete();
    AwaitCallbacks(kLongestBlockedCallback);
  }

  // Blocks until the callbacks have run, if they come before the calling
  // thread's next collective in `group`. Returns false if it overtakes them.
  bool AwaitCallbacksBefore(uint64_t group) {
    if (taken_by_ == OwnThreadId()) {
      if (AwaitCallbacks(kLongestBlockedCallback)) return true;
      run_.NoteOvertaken();
      return false;
    }
    // The other thread may have handed over to this one. If the callbacks are
    // blocked, they have probably done so themselves, and wait for it.
    return group != calls_.front()->in_flight().call().group ||
           AwaitCallbacks(absl::ZeroDuration());
  }

 private:
  // Returns false if the callbacks that the future has now are blocked.
  bool AwaitCallbacks(absl::Duration longest_block) {
    if (HasCallback(*own_)) own_->wait();
    return !own_->completed() || run_.Await(longest_block);
  }

  int site() const { return calls_.front()->in_flight().call().site; }

  bool IsWanted() const {
    return IsAwaited(*own_) || IsFinishingCalls() ||
           std::ranges::all_of(calls_, [](const auto& call) {
             return call->in_flight().ended();
           });
  }

  // If the hold expires, the program may be polling.
  void Hold() {
    const ScopedThreadRole role(ThreadRole::kCallback);
    const absl::Duration end = Uptime() + kLongestHold;
    while (!IsWanted() && Uptime() < end) absl::SleepFor(kLookInterval);
    ProcessLocal<HoldBudget>().GiveBack(site(),
                                        /*expired=*/!error_ && !IsWanted());
    Complete();
  }

  const FuturePtr own_;
  const CallStates calls_;
  const bool gives_result_;
  const int taken_by_ = OwnThreadId();
  const std::string label_ = LabelNow();
  std::optional<OpenFuture> open_{std::in_place};
  Waiting waiting_{calls_, *own_};
  CallbackRun run_;

  std::recursive_mutex mutex_;
  std::optional<c10::IValue> value_;  // Set once the real future has completed.
  std::exception_ptr error_;          // Of the real future.
  std::exception_ptr call_error_;
  bool completing_ = false;
  std::atomic<bool> has_result_ = false;
};

}  // namespace

void RenewHoldBudget() { ProcessLocal<HoldBudget>().Renew(); }

bool AwaitEarlierCallbacks(uint64_t group) {
  TakenFutures& taken = TakenHere();
  std::unique_lock lock(taken.mutex);
  std::erase_if(taken.list, [](const auto& each) { return each.expired(); });
  const std::vector<std::weak_ptr<FutureForwarder>> earlier = taken.list;
  lock.unlock();
  bool in_order = true;
  for (const auto& each : earlier) {
    if (const auto forwarder = each.lock())
      in_order = forwarder->AwaitCallbacksBefore(group) && in_order;
  }
  return in_order;
}

void ForwardCompletion(Future& real, const FuturePtr& own,
                       const CallStates& calls, bool gives_result) {
  const auto forwarder =
      std::make_shared<FutureForwarder>(own, calls, gives_result);
  std::function<void()> complete_now;
  if (!gives_result) {
    complete_now = [weak = std::weak_ptr(forwarder)] {
      if (const auto held = weak.lock()) held->CompleteForWait();
    };
  }
  for (const auto& call : calls) call->NoteFuture(complete_now);
  // On NCCL too, the future of getFutureResult() completes later.
  if (!gives_result && !calls.empty() &&
      std::ranges::all_of(calls, [](const auto& call) {
        return call->family() == Family::kNcclOnCpu &&
               call->in_flight().call().side == Side::kCollective;
      })) {
    TakenFutures& taken = TakenHere();
    const std::scoped_lock lock(taken.mutex);
    taken.list.push_back(forwarder);
  }
  real.addCallback(
      [forwarder](Future& done) { forwarder->OnRealCompletion(done); });
}

}  // namespace lockstep::internal::inline groups
