// A worker's connection to its launcher.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_
#define LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_

#include <sys/types.h>

#include <atomic>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/internal/monitor/crash_handler.h"
#include "lockstep/internal/monitor/parent_link.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "lockstep/launch/internal/protocol.h"

namespace lockstep::internal::inline launch {

// Every method ends the process if the launcher cannot be reached.
class WorkerLink final : CrashHooks {
 public:
  // From now on, crashes, exits and failed assertions are reported.
  static WorkerLink& Open(Channel channel, bool forked);

  // Returns the worker's local rank, and the segments of its WorkerOrder.
  std::pair<int, SegmentList> AwaitOrder();

  // Turns the checker on if the launcher has sent a call table. It compares
  // calls only if the `whole_world` belongs to this launch.
  void StartChecker(int rank, int world_size, bool whole_world);

  // Reports an exception with the current stack, so call it within the throw.
  void ReportException(ExceptionText exception);

  // Exits with `status` if this process is a fork of the worker, which must not
  // report in the worker's name.
  void ExitIfAFork(int status) const;

  // Sends the result, and waits up to kLinger for the other workers. Returns
  // whether all of them have returned.
  bool Return(const SegmentList& result);

 private:
  explicit WorkerLink(Channel channel);

  void Send(const to_launcher::Message& message) const;

  bool Finished() const override { return finished_; }
  void ExitForked(absl::FunctionRef<void()> exit) override;

  const ParentLink parent_;
  const pid_t pid_;
  const bool inherited_failure_;
  Fd table_;
  std::atomic<bool> finished_ = false;
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_
