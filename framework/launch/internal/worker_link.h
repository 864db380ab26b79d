// A worker's end of its connection to the launcher.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_
#define LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_

#include <sys/types.h>

#include <atomic>
#include <string_view>
#include <utility>

#include "lockstep/internal/stacks/crash_handler.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "lockstep/launch/internal/protocol.h"

namespace lockstep::internal::inline launch {

// Ends the process if the launcher cannot be reached.
class WorkerLink final : CrashListener {
 public:
  // From now on the launcher hears of crashes, exits and failed assertions.
  static WorkerLink& Open(Channel channel, bool forked);

  // The local rank and the order.
  std::pair<int, SegmentList> AwaitOrder();

  // Turns the checker on if the launcher has sent a board with the order.
  // Unless `whole_world`, it compares no calls.
  void StartChecker(int rank, int world_size, bool whole_world);

  // Call it from within the throw.
  void TellOfThrow(const ExceptionText& exception);

  // A process that the worker forked must not speak for it.
  void EndIfAFork(int status) const;

  // Sends the result, and lingers. Returns whether all workers have returned.
  bool Return(const SegmentList& result);

 private:
  explicit WorkerLink(Channel channel);

  void Tell(MessageType type, int64_t number = 0,
            absl::Span<const std::string_view> texts = {}) const;

  void OnFault(int signal) override { Tell(kFault, signal); }
  void OnRecovered() override { Tell(kRecovered); }
  void OnFinalStack(std::string_view stack) override {
    Tell(kStack, 0, {stack});
  }
  void OnRequestedStack(std::string_view stack) override {
    Tell(kStack, 0, {stack});
  }
  void OnLastWords(std::string_view words) override {
    Tell(kLastWords, 0, {words});
  }
  bool Finished() const override { return finished_; }
  void EndForked(absl::FunctionRef<void()> end) override;

  const Channel channel_;
  const pid_t pid_;
  const bool inherited_failure_;
  Fd table_;
  std::atomic<bool> finished_ = false;
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_WORKER_LINK_H_
