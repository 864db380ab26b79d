#include "lockstep/launch/internal/worker_link.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline launch {

// Static members of testing::Test. Null in a program without GoogleTest.
[[gnu::weak]] bool HasFatalFailure() asm("_ZN7testing4Test15HasFatalFailureEv");
[[gnu::weak]] bool HasNonfatalFailure() asm(
    "_ZN7testing4Test18HasNonfatalFailureEv");
[[gnu::weak]] bool IsSkipped() asm("_ZN7testing4Test9IsSkippedEv");

namespace {

constexpr char kUnreported[] =
    "a GoogleTest assertion failed in it, or it skipped: see its output";

// For a test with GoogleTest but not the harness, which could otherwise pass.
bool HasUnreportedFailure() {
  return linked_test_bridge == nullptr && HasFatalFailure != nullptr &&
         (HasFatalFailure() || HasNonfatalFailure() || IsSkipped());
}

[[noreturn]] void LoseLink() {
  constexpr int kStatus = 70;
  constexpr std::string_view kText =
      "lockstep: this worker cannot reach its launcher. Did it close a file "
      "descriptor that was not its own?\n";
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, kText.data(), kText.size());
  _exit(kStatus);
}

}  // namespace

WorkerLink::WorkerLink(Channel channel)
    : channel_(std::move(channel)),
      pid_(getpid()),
      inherited_failure_(HasUnreportedFailure()) {}

WorkerLink& WorkerLink::Open(Channel channel, bool forked) {
  // Never destroyed, as other threads may use it until the process is gone.
  auto* const link = new WorkerLink(std::move(channel));
  InstallCrashHandler(*link, forked);
  if (linked_test_bridge != nullptr) {
    linked_test_bridge->Forward([link](const TestFailure& failure) {
      link->Tell(kTestFailure, failure.line,
                 {CutMiddle(failure.file, kMaxNameBytes),
                  CutMiddle(failure.message, kMaxMessageBytes)});
    });
  }
  link->Tell(kArrived, getpid());
  return *link;
}

std::pair<int, SegmentList> WorkerLink::AwaitOrder() {
  std::pair<int, SegmentList> order;
  while (true) {
    absl::StatusOr<std::optional<Message>> received = channel_.Receive();
    if (!received.ok()) LoseLink();
    Message& message = **received;
    if (message.type == kLocalRank) {
      order.first = static_cast<int>(message.number);
      if (!message.fds.empty()) table_ = std::move(message.fds[0]);
      // Under Yama, the launcher could not otherwise see how our threads sleep.
      if (pid_t launcher;
          table_.valid() && absl::SimpleAtoi(message.text(0), &launcher))
        prctl(PR_SET_PTRACER, launcher);
    }
    if (OrThrow(TakeSegments(message, order.second))) return order;
  }
}

void WorkerLink::StartChecker(int rank, int world_size, bool whole_world) {
  if (!table_.valid()) return;
  SharedCallTable table =
      OrThrow(SharedCallTable::Map(std::exchange(table_, {})));
  const auto sink = [this](const Problem& problem) {
    Tell(kProblem, 0, {ToBytes(problem)});
  };
  if (whole_world)
    return Activate(
        new ComparingRecorder(std::move(table), rank, world_size, sink));
  Activate(new RelayingRecorder(std::move(table), rank, world_size, sink,
                                [](const RecorderEvent& /*to_nobody*/) {}));
}

void WorkerLink::TellOfThrow(const ExceptionText& exception) {
  EndIfAFork(EXIT_FAILURE);
  finished_ = true;
  const auto stack = std::make_unique<RawStack>();
  stack->Capture();
  // A test that expects the exception must not take that for all there is.
  const bool failed = HasUnreportedFailure() && !inherited_failure_;
  Tell(kException, 0,
       {CutMiddle(failed ? kUnreported : exception.message, kMaxMessageBytes),
        CutMiddle(exception.type, kMaxNameBytes), stack->text()});
}

void WorkerLink::EndIfAFork(int status) const {
  if (getpid() == pid_) return;
  std::fflush(nullptr);
  _exit(status);
}

bool WorkerLink::Return(const SegmentList& result) {
  if (HasUnreportedFailure() && !inherited_failure_)
    throw std::runtime_error(kUnreported);
  // A peer may yet fail, and we be killed.
  std::cout.flush();
  std::fflush(nullptr);
  if (!SendSegments(channel_, result)) {
    OrThrow(absl::ErrnoToStatus(errno, "cannot send the result"));
  }
  finished_ = true;
  return channel_.Receive(Uptime() + kLinger)
      .value_or(std::nullopt)
      .has_value();
}

void WorkerLink::EndForked(absl::FunctionRef<void()> end) {
  linked_test_bridge != nullptr ? linked_test_bridge->EndForked(end) : end();
}

void WorkerLink::Tell(MessageType type, int64_t number,
                      absl::Span<const std::string_view> texts) const {
  if (!channel_.Send(type, number, texts)) LoseLink();
}

}  // namespace lockstep::internal::inline launch
