// A call that the backend has taken, from then until the program knows how it
// ended.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_
#define LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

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

// A call is listed, and so kept alive, until it has ended and its future has
// been completed. Gloo would forget a send whose work is destroyed, and its
// peer would hang. Everything after Start() is thread-safe.
class CallState : public std::enable_shared_from_this<CallState> {
 public:
  explicit CallState(Family family) : family_(family) {}

  // Carries out the injector's `orders` to corrupt the call, now or as it ends.
  void TakeOrders(Injector::Orders orders, const Request& request);

  // Posts the call, puts shadows in the place of its tensors if `watch`, and
  // gives it to the backend. Throws RefusedCall, or what `pass_on` throws.
  void Start(Recorder& recorder, const Request& request, bool watch,
             bool may_block, absl::FunctionRef<WorkPtr()> pass_on);
  // The same for a call that counts only if the backend takes it. Its buffers
  // are not watched.
  void StartIfTaken(Recorder& recorder, const Request& request,
                    absl::FunctionRef<WorkPtr()> pass_on);

  InFlightCall& flight() const { return *flight_; }
  const Shadows& shadows() const { return shadows_; }
  // Null if the backend gave none.
  const WorkPtr& real() const { return real_; }
  bool on_gpu() const { return on_gpu_; }

  // The program has taken a future of the call, which will settle it. If that
  // future may be held back, `complete_now` ends the hold.
  void NoteFuture(std::function<void()> complete_now);
  void NoteFutureCompleted();

  // The backend is done with the call, without an error if `error` is null.
  // Settle() first completes a future that is held back, and SettleForFuture()
  // is for that future itself. Only the first of all such calls has any effect.
  void Settle(const std::exception_ptr& error);
  void SettleForFuture(const std::exception_ptr& error);

  // The program has been thrown the call's error, or has read it.
  void NoteErrorReceived(const std::exception_ptr& error);
  // A wait has timed out, and the call may still be on its way.
  void NoteTimeout();
  // The program has aborted the call's work, or its whole backend.
  void NoteAborted();
  void NoteBackendAborted();
  // The program has let go of the call's last work.
  void NoteDropped();

  // The listed calls of a group, the collectives first.
  static CallStates OfGroup(uint64_t group);

 private:
  void List();
  void Unlist();
  void NoteEnded();
  void StopWatching();
  void Succeed();
  void Fail(const std::exception_ptr& error);
  void SettleEarlierCollectives(bool all_succeeded) const;
  bool IsCollectiveOnGloosCpu() const;
  bool SettleByItself();
  void Forgive();
  InFlightCall::RaceTest MakeRaceTest();

  const Family family_;
  Shadows shadows_;
  std::shared_ptr<InFlightCall> flight_;
  WorkPtr real_;
  bool on_gpu_ = false;
  Injector::Orders orders_;
  at::Tensor to_corrupt_;  // As the call succeeds.

  std::atomic<bool> has_future_ = false;
  std::atomic<bool> forgiven_ = false;  // Whether its error need not be read.
  std::mutex mutex_;
  std::optional<OperatorWatch> watch_;
  std::function<void()> complete_future_;
};

// Shows on the board, while it lives, that the calling thread or a future waits
// for those of the calls that have not ended.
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
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CALL_STATE_H_
