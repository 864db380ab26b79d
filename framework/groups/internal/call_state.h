// The state of a call that the backend has accepted, until the program knows
// how it ended.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_
#define LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "lockstep/check/internal/rank/callback_run.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/faults/internal/injector.h"
#include "lockstep/groups/internal/operator_watch.h"
#include "lockstep/groups/internal/request.h"
#include "lockstep/groups/internal/shadows.h"
#include "torch/csrc/distributed/c10d/Work.hpp"

namespace lockstep::internal::inline groups {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class CallState;
using CallStates = std::vector<std::shared_ptr<CallState>>;

// Connects the backend's work for one call with the InFlightCall that watches
// its buffers, and owns the shadow tensors. CheckedWork and the call's futures
// tell it what the program does. The call is "settled" when the program could
// first know its outcome, and only then does the program get the outputs.
//
// A per-process list keeps each CallState alive until the call has ended and
// its future has been completed. Without that, Gloo would forget a send whose
// work is destroyed, and the peer would hang. All methods are thread-safe after
// Start().
class CallState : public std::enable_shared_from_this<CallState> {
 public:
  explicit CallState(Family family) : family_(family) {}

  // Applies an injected corruption, if there is one, either now or when the
  // call ends.
  void ApplyFaults(Injector::CallFaults faults, const Request& request);

  // Posts the call, replaces its tensors with shadows if `watch` is set, and
  // calls `pass_on` to give it to the backend. Throws RefusedCall, or whatever
  // `pass_on` throws.
  void Start(Recorder& recorder, const Request& request, bool watch,
             bool may_block, absl::FunctionRef<WorkPtr()> pass_on);
  // Like Start(), but posts the call only after the backend has accepted it,
  // and does not watch its buffers.
  void StartIfTaken(Recorder& recorder, const Request& request,
                    absl::FunctionRef<WorkPtr()> pass_on);

  InFlightCall& in_flight() const { return *in_flight_; }
  const Shadows& shadows() const { return shadows_; }
  // Returns the backend's work, or null if it returned none.
  const WorkPtr& real() const { return real_; }
  bool on_gpu() const { return on_gpu_; }
  Family family() const { return family_; }
  // Whether the call makes a connection on NCCL, and so blocks the host.
  bool connects() const { return connects_; }

  // Whether the calling thread may ask the work if it has completed. CUDA
  // refuses that for a captured call, and for any call during a capture.
  bool MayQuery() const;

  // On NCCL a call in a batch has no work until it gets that of the batch.
  void SetWork(WorkPtr real) { real_ = std::move(real); }

  // Notes that the program has taken a future, which will settle the call. If
  // the future's completion may be delayed, `complete_now` ends the delay.
  void NoteFuture(std::function<void()> complete_now);
  void NoteFutureCompleted();

  // Ends the call, successfully if `error` is null. Settle() first completes a
  // future whose completion is being delayed; that future itself calls
  // SettleForFuture(). Only the first call of either has an effect.
  void Settle(const std::exception_ptr& error);
  void SettleForFuture(const std::exception_ptr& error);

  // Notes that the call's error was thrown to the program, or read by it.
  void NoteErrorReceived(const std::exception_ptr& error);
  // Notes that a wait has timed out. The call may still complete.
  void NoteTimeout();
  // These note that the program has aborted the call's work, or its whole
  // backend.
  void NoteAborted();
  void NoteBackendAborted();
  // Notes that the program has destroyed the last work that refers to the call.
  void NoteDropped();

  // Returns the listed calls of a group, the collectives first.
  static CallStates OfGroup(uint64_t group);
  static CallStates All();
  // Returns null unless the call is listed.
  static std::shared_ptr<CallState> Find(uint64_t group, int stream,
                                         int64_t serial);

 private:
  // Orders calls by group, then by stream, then by serial.
  using Key = std::tuple<uint64_t, int, int64_t>;
  struct Listed;

  static CallStates ListedBetween(const Key& first, const Key& end);
  Key key() const;
  void TakeFacts(const Request& request);
  void List();
  void Unlist();
  void NoteEnded();
  void StopWatching();
  void Succeed();
  void Fail(const std::exception_ptr& error);
  void SettleEarlierCollectives(bool all_succeeded) const;
  void SettleEarlierOnStream() const;
  void SettleOldSends() const;
  void GiveUpGroup() const;
  bool IsCollectiveOnGloosCpu() const;
  bool SettleByItself();
  void IgnoreError();
  InFlightCall::RaceTest MakeRaceTest();

  const Family family_;
  Shadows shadows_;
  std::shared_ptr<InFlightCall> in_flight_;
  WorkPtr real_;
  bool on_gpu_ = false;
  bool connects_ = false;
  Injector::CallFaults faults_;
  at::Tensor to_corrupt_;  // The output to corrupt when the call succeeds.

  std::atomic<bool> has_future_ = false;
  // Whether the program may leave the call's error unread.
  std::atomic<bool> error_ignored_ = false;
  std::mutex mutex_;
  std::optional<OperatorWatch> watch_;
  std::function<void()> complete_future_;
};

// While it lives, the call table shows that the calling thread, or a future, is
// waiting for those of the calls that have not ended.
class Waiting {
 public:
  Waiting(const CallStates& calls, bool timed);
  Waiting(const CallStates& calls, const c10::ivalue::Future& future);
  Waiting(const Waiting&) = delete;
  ~Waiting() { End(); }

  void End();

 private:
  void Begin(const CallStates& calls,
             absl::FunctionRef<SharedCallTable::Id(const Call&)> post);

  Recorder* recorder_ = nullptr;
  std::vector<SharedCallTable::Id> waits_;
  std::optional<WaitForPeer> for_peer_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_
