#include "lockstep/launch/internal/outcome.h"

#include <algorithm>
#include <csignal>
#include <map>
#include <tuple>
#include <utility>
#include <variant>

#include "absl/functional/overload.h"
#include "absl/log/absl_check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/stack_text.h"
#include "lockstep/launch/internal/protocol.h"

namespace lockstep::internal::inline launch {
namespace {

using Cause = LaunchError::Cause;

struct Failure {
  const WorkerRecord* worker;
  Cause cause;
  absl::Duration time;
  std::string predicate;  // Completes "rank 1 ...".
  bool lost_connection = false;
};

absl::Span<const Frame> FramesOf(const WorkerRecord& worker,
                                 const NamedStacks& stacks) {
  const auto found = stacks.frames.find(worker.raw_stack.value_or(""));
  if (found == stacks.frames.end()) return {};
  return found->second;
}

std::string StackOf(const WorkerRecord& worker, const NamedStacks& stacks) {
  const absl::Span<const Frame> frames = FramesOf(worker, stacks);
  return frames.empty() ? "" : PrefixLines(StackText(frames), "    ");
}

Failure FromEnd(const WorkerRecord& worker, ExitStatus status,
                absl::Duration time) {
  Failure failure{.worker = &worker,
                  .cause = status.signal != 0 ? Cause::kCrash : Cause::kExit,
                  .time = time,
                  .predicate = status.ToString(),
                  .lost_connection = status.signal == SIGPIPE ||
                                     MentionsLostConnection(worker.last_words)};
  if (worker.returned) {
    failure.predicate += " after its function returned";
  } else if (status.signal == 0 && worker.arrived) {
    failure.predicate += " before its function returned";
  } else if (status.signal == 0) {
    failure.cause = Cause::kNotStarted;
    absl::StrAppend(&failure.predicate,
                    " before it handed control to Lockstep. ", kHandOverAdvice);
  }
  if (!worker.last_words.empty()) failure.predicate += ": " + worker.last_words;
  return failure;
}

std::optional<Failure> FailureOf(const WorkerRecord& worker) {
  if (const auto& thrown = worker.exception) {
    return {{.worker = &worker,
             .cause = Cause::kException,
             .time = thrown->time,
             .predicate =
                 absl::StrCat("threw ", thrown->type, ": ", thrown->message),
             .lost_connection = MentionsLostConnection(thrown->message)}};
  }
  if (worker.fault) {
    return FromEnd(worker, ExitStatus::Killed(worker.fault->signal),
                   worker.fault->time);
  }
  if (!worker.Failed()) return std::nullopt;
  const ChildEnd& end = *worker.end;
  if (!end.start_error) return FromEnd(worker, end.status, end.time);
  return {{.worker = &worker,
           .cause = Cause::kNotStarted,
           .time = end.time,
           .predicate = absl::StrCat("did not start: ", *end.start_error)}};
}

bool WaitsForAPeer(absl::Span<const Frame> frames) {
  return std::ranges::any_of(frames, [](const Frame& frame) {
    return absl::StrContains(frame.function, "c10d::") ||
           absl::StrContains(frame.function, "Membership::");
  });
}

LaunchError Error(int rank, Cause cause, const std::string& text) {
  return {rank, cause, Printable(absl::StripSuffix(text, "\n"))};
}

}  // namespace

void WorkerRecord::Apply(const to_launcher::Message& message,
                         absl::Duration time) {
  if (const auto* started = std::get_if<ChildStarted>(&message)) {
    arrived = true;
    pid = started->pid;
  }
  if (std::holds_alternative<TestFailure>(message)) failed_assertion = true;
  if (std::holds_alternative<SegmentsEnd>(message)) returned = time;
  if (exception) return;
  if (const auto* thrown = std::get_if<ExceptionThrown>(&message)) {
    exception = {
        .type = thrown->type, .message = thrown->message, .time = time};
    raw_stack = thrown->raw_stack;
  }
  const auto* report = std::get_if<CrashReport>(&message);
  if (report == nullptr) return;
  std::visit(
      absl::Overload{[&](const crash_report::FatalSignal& fatal) {
                       fault = {fatal.signal, time};
                     },
                     [&](const crash_report::Recovered&) {
                       fault.reset();
                       raw_stack.reset();
                     },
                     [&](const crash_report::Terminated& terminated) {
                       last_words = terminated.reason;
                     },
                     [](const crash_report::SanitizerReport&) {},
                     [&](const auto& stack) { raw_stack = stack.raw_stack; }},
      *report);
}

bool WorkerRecord::Failed() const {
  return exception || (end && (fault || !returned || !end->status.ok()));
}

bool WorkerRecord::FailedBefore(absl::Duration time) const {
  const std::optional<Failure> failure = FailureOf(*this);
  return failure && Failed() && failure->time < time;
}

LaunchError FirstCause(const WorkerRecords& records,
                       const NamedStacks& stacks) {
  std::vector<Failure> failures;
  for (const WorkerRecord& worker : records) {
    if (auto failure = FailureOf(worker))
      failures.push_back(*std::move(failure));
  }
  ABSL_CHECK(!failures.empty());
  const Failure& first =
      *std::ranges::min_element(failures, {}, [](const Failure& each) {
        return std::tuple(each.lost_connection, each.time);
      });
  const int rank = first.worker->rank;
  std::string text = absl::StrCat("rank ", rank, " ", first.predicate, "\n",
                                  StackOf(*first.worker, stacks));
  if (!first.lost_connection) return Error(rank, first.cause, text);

  std::vector<int> gone;
  for (const WorkerRecord& worker : records) {
    if (!worker.returned || *worker.returned > first.time) continue;
    if (worker.failed_assertion) {
      return Error(worker.rank, Cause::kAssertion,
                   absl::StrCat("rank ", worker.rank,
                                " failed an assertion and returned while rank ",
                                rank, " waited for it"));
    }
    gone.push_back(worker.rank);
  }
  if (!gone.empty()) {
    absl::StrAppend(&text, "  ", NameRanks(gone),
                    " had already returned. Do all ranks make the same calls?");
  }
  return Error(rank, first.cause, text);
}

LaunchError TimedOut(const WorkerRecords& records, const NamedStacks& stacks,
                     absl::Duration limit) {
  const bool all_returned = std::ranges::all_of(
      records,
      [](const WorkerRecord& worker) { return worker.returned.has_value(); });
  std::vector<int> late;
  std::vector<int> waiting;
  std::map<std::string, std::vector<int>> by_stack;
  for (const WorkerRecord& worker : records) {
    if (worker.end || (worker.returned && !all_returned)) continue;
    (WaitsForAPeer(FramesOf(worker, stacks)) ? waiting : late)
        .push_back(worker.rank);
    const std::string stack = StackOf(worker, stacks);
    by_stack[!worker.arrived
                 ? absl::StrCat(" never handed control to Lockstep. ",
                                kHandOverAdvice, "\n")
             : stack.empty() ? " gave no stack\n"
                             : " at:\n" + stack]
        .push_back(worker.rank);
  }
  const bool only_waiting = late.empty();
  if (only_waiting) late.swap(waiting);
  ABSL_CHECK(!late.empty());

  std::string text = absl::StrCat(
      NameRanks(late),
      all_returned ? " returned, but did not exit" : " did not return",
      " within ", absl::FormatDuration(limit),
      waiting.empty() ? "" : ", and " + NameRanks(waiting) + " waited", "\n");
  for (const auto& [stack, ranks] : by_stack) {
    absl::StrAppend(&text, "  ", NameRanks(ranks), stack);
  }
  return Error(late.front(), Cause::kTimeout, text);
}

}  // namespace lockstep::internal::inline launch
