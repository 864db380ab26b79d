#include "lockstep/internal/monitor/supervisor/first_cause.h"

#include <algorithm>
#include <csignal>
#include <variant>

#include "absl/functional/overload.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline monitor {

namespace {

// A child reports an exception or a fatal signal as it happens. But the program
// may have caught an error, or a future may have held it, shortly before.
constexpr absl::Duration kReportedHeadStart = absl::Milliseconds(50);

}  // namespace

FailureTiming FailureTiming::OfException(const ExceptionThrown& exception,
                                         absl::Duration time) {
  return {time, kReportedHeadStart, MentionsLostConnection(exception.message)};
}

void ChildProcess::Apply(const CrashReport& report, absl::Duration time) {
  std::visit(
      absl::Overload{[&](const crash_report::FatalSignal& fatal) {
                       fatal_signal = {fatal.signal, time};
                     },
                     [&](const crash_report::Recovered& /*recovered*/) {
                       fatal_signal.reset();
                       final_stack.reset();
                     },
                     [&](const crash_report::FinalStack& stack) {
                       final_stack = stack.raw_stack;
                     },
                     [&](const crash_report::RequestedStack& stack) {
                       requested_stack = stack.raw_stack;
                     },
                     [&](const crash_report::ThreadStack& stack) {
                       if (stack.thread == 0) {
                         has_all_stacks = true;
                       } else {
                         thread_stacks[stack.thread] = stack.raw_stack;
                       }
                     },
                     [&](const crash_report::Terminated& terminated) {
                       terminate_reason = terminated.reason;
                     },
                     [](const crash_report::SanitizerReport& /*report*/) {}},
      report);
}

ChildProcess::Death ChildProcess::GetDeath() const {
  Death death;
  if (fatal_signal) {
    death = {ExitStatus::Killed(fatal_signal->signal),
             {fatal_signal->time, kReportedHeadStart}};
  } else if (end) {
    // We see any other end only once the process is gone, which can be slow.
    death = {end->status, {end->time, absl::InfiniteDuration()}};
  }
  // Gloo gets SIGPIPE if it writes to a peer that has just died.
  death.timing.lost_connection = death.status.signal == SIGPIPE ||
                                 MentionsLostConnection(terminate_reason);
  return death;
}

void CauseFinder::Add(int child, const FailureTiming& failure) {
  Blame& blame = children_[child];
  blame.lost_connection |= failure.lost_connection;
  if (blame.lost_connection) return;
  blame.since = std::min(blame.since, failure.time - failure.head_start);
}

bool CauseFinder::IsConsequence(int child, const FailureTiming& failure) const {
  return failure.lost_connection &&
         std::ranges::any_of(children_, [&](const auto& peer) {
           return peer.first != child && peer.second.since <= failure.time;
         });
}

}  // namespace lockstep::internal::inline monitor
