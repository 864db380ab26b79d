#include "lockstep/launch/internal/worker_link.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline launch {

// Static members of testing::Test. Null in a program without GoogleTest.
[[gnu::weak]] bool HasFatalFailure() asm("_ZN7testing4Test15HasFatalFailureEv");
[[gnu::weak]] bool HasNonfatalFailure() asm(
    "_ZN7testing4Test18HasNonfatalFailureEv");
[[gnu::weak]] bool IsSkipped() asm("_ZN7testing4Test9IsSkippedEv");

namespace {

constexpr char kUnreported[] =
    "a GoogleTest assertion failed in it, or it skipped: see its output";

// A test that has GoogleTest but not the harness would pass without this check.
bool HasUnreportedFailure() {
  return linked_test_bridge == nullptr && HasFatalFailure != nullptr &&
         (HasFatalFailure() || HasNonfatalFailure() || IsSkipped());
}

constexpr int kLostLauncherStatus = 70;
constexpr std::string_view kLostLauncherText =
    "lockstep: this worker cannot reach its launcher. Did it close a file "
    "descriptor that was not its own?\n";

}  // namespace

WorkerLink::WorkerLink(Channel channel)
    : parent_(std::move(channel), kLostLauncherText, kLostLauncherStatus),
      pid_(getpid()),
      inherited_failure_(HasUnreportedFailure()) {}

WorkerLink& WorkerLink::Open(Channel channel, bool forked) {
  // It is never destroyed, as other threads may use it until the process ends.
  auto* const link = new WorkerLink(std::move(channel));
  InstallCrashHandler(link->parent_, *link, forked);
  if (linked_test_bridge != nullptr) {
    linked_test_bridge->Forward([link](const TestFailure& failure) {
      link->Send(TestFailure{CutMiddle(failure.file, kMaxNameBytes),
                             failure.line,
                             CutMiddle(failure.message, kMaxTextBytes)});
    });
  }
  link->Send(ChildStarted{getpid()});
  return *link;
}

std::pair<int, SegmentList> WorkerLink::AwaitOrder() {
  std::pair<int, SegmentList> order;
  while (true) {
    auto received = parent_.Receive<to_worker::Message>();
    if (const auto* welcome =
            std::get_if<to_worker::Welcome>(&received.message)) {
      order.first = welcome->local_rank;
      if (!received.fds.empty()) table_ = std::move(received.fds[0]);
      // The Yama security module would otherwise keep the launcher from seeing
      // what our threads wait for.
      if (table_.valid()) prctl(PR_SET_PTRACER, welcome->launcher_pid);
    }
    OrThrow(TakeSegments(received, order.second));
    if (std::holds_alternative<SegmentsEnd>(received.message)) return order;
  }
}

void WorkerLink::StartChecker(int rank, int world_size, bool whole_world) {
  if (!table_.valid()) return;
  SharedCallTable table =
      OrThrow(SharedCallTable::Map(std::exchange(table_, {})));
  const auto sink = [this](const Finding& finding) { Send(finding); };
  if (whole_world) {
    auto* const recorder =
        new ComparingRecorder(std::move(table), rank, world_size, sink);
    recorder->AnnounceTo([this](const NcclEvent& event) { Send(event); });
    return Activate(recorder);
  }
  Activate(new RelayingRecorder(std::move(table), rank, world_size, sink,
                                [](const RecorderEvent& /*to_nobody*/) {}));
}

void WorkerLink::ReportException(ExceptionText exception) {
  ExitIfAFork(EXIT_FAILURE);
  finished_ = true;
  // A test that expects the exception must not miss a failed assertion.
  if (HasUnreportedFailure() && !inherited_failure_)
    exception = {.type = exception.type, .message = kUnreported};
  parent_.SendException(exception);
}

void WorkerLink::ExitIfAFork(int status) const {
  if (getpid() == pid_) return;
  std::fflush(nullptr);
  _exit(status);
}

bool WorkerLink::Return(const SegmentList& result) {
  if (HasUnreportedFailure() && !inherited_failure_)
    throw std::runtime_error(kUnreported);
  // If a peer fails, this worker will be killed with its buffers unwritten.
  std::cout.flush();
  std::fflush(nullptr);
  if (!SendSegments<to_launcher::Message>(parent_.channel(), result)) {
    OrThrow(absl::ErrnoToStatus(errno, "cannot send the result"));
  }
  finished_ = true;
  const auto reply =
      parent_.channel().Receive<to_worker::Message>(Uptime() + kLinger);
  return reply.ok() && reply->has_value();
}

void WorkerLink::ExitForked(absl::FunctionRef<void()> exit) {
  linked_test_bridge != nullptr ? linked_test_bridge->ExitForked(exit) : exit();
}

void WorkerLink::Send(const to_launcher::Message& message) const {
  parent_.Send<to_launcher::Message>(message);
}

}  // namespace lockstep::internal::inline launch
