#include "lockstep/launch/internal/outcome.h"

#include <algorithm>
#include <map>
#include <utility>
#include <variant>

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
  FailureTiming timing;
  std::string predicate;  // Completes "rank 1 ...".
};

absl::Span<const Frame> FramesOf(const WorkerRecord& worker,
                                 const NamedStacks& stacks) {
  const auto found = stacks.frames.find(worker.RawStack().value_or(""));
  if (found == stacks.frames.end()) return {};
  return found->second;
}

std::string StackOf(const WorkerRecord& worker, const NamedStacks& stacks) {
  const absl::Span<const Frame> frames = FramesOf(worker, stacks);
  return frames.empty() ? "" : PrefixLines(StackText(frames), "    ");
}

Failure FromDeath(const WorkerRecord& worker) {
  const auto [status, timing] = worker.GetDeath();
  Failure failure{.worker = &worker,
                  .cause = status.signal != 0 ? Cause::kCrash : Cause::kExit,
                  .timing = timing,
                  .predicate = status.ToString()};
  if (worker.returned) {
    failure.predicate += " after its function returned";
  } else if (status.signal == 0 && worker.HasStarted()) {
    failure.predicate += " before its function returned";
  } else if (status.signal == 0) {
    failure.cause = Cause::kNotStarted;
    absl::StrAppend(&failure.predicate,
                    " before it handed control to Lockstep. ", kHandOverAdvice);
  }
  if (!worker.terminate_reason.empty())
    failure.predicate += ": " + worker.terminate_reason;
  return failure;
}

std::optional<Failure> FailureOf(const WorkerRecord& worker) {
  if (worker.exception) {
    const auto& [thrown, time] = *worker.exception;
    return {{.worker = &worker,
             .cause = Cause::kException,
             .timing = FailureTiming::OfException(thrown, time),
             .predicate =
                 absl::StrCat("threw ", thrown.type, ": ", thrown.message)}};
  }
  if (!worker.fatal_signal && !worker.Failed()) return std::nullopt;
  Failure failure = FromDeath(worker);
  if (worker.end && worker.end->start_error) {
    failure.cause = Cause::kNotStarted;
    failure.predicate = "did not start: " + *worker.end->start_error;
  }
  return failure;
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
  if (const auto* started = std::get_if<ChildStarted>(&message))
    pid = started->pid;
  if (std::holds_alternative<TestFailure>(message)) failed_assertion = true;
  if (std::holds_alternative<SegmentsEnd>(message)) returned = time;
  if (exception) return;
  if (const auto* thrown = std::get_if<ExceptionThrown>(&message))
    exception = {*thrown, time};
  if (const auto* report = std::get_if<CrashReport>(&message))
    ChildProcess::Apply(*report, time);
}

std::optional<std::string> WorkerRecord::RawStack() const {
  if (exception) return exception->thrown.raw_stack;
  return requested_stack ? requested_stack : final_stack;
}

bool WorkerRecord::Failed() const {
  return exception || (end && (fatal_signal || !returned || !end->status.ok()));
}

bool WorkerRecord::FailedBefore(absl::Duration time) const {
  const std::optional<Failure> failure = FailureOf(*this);
  return failure && Failed() && failure->timing.time < time;
}

LaunchError FirstCause(const WorkerRecords& records,
                       const NamedStacks& stacks) {
  std::vector<Failure> causes;
  CauseFinder finder;
  for (const WorkerRecord& worker : records) {
    if (auto failure = FailureOf(worker)) {
      finder.Add(worker.rank, failure->timing);
      causes.push_back(*std::move(failure));
    }
  }
  std::erase_if(causes, [&](const Failure& each) {
    return finder.IsConsequence(each.worker->rank, each.timing);
  });
  ABSL_CHECK(!causes.empty());
  std::ranges::stable_sort(
      causes, {}, [](const Failure& each) { return each.timing.time; });
  const Failure& first = causes.front();
  const int rank = first.worker->rank;
  std::string text = absl::StrCat("rank ", rank, " ", first.predicate, "\n",
                                  StackOf(*first.worker, stacks));
  if (!first.timing.lost_connection) return Error(rank, first.cause, text);

  std::vector<int> gone;
  for (const WorkerRecord& worker : records) {
    if (!worker.returned || *worker.returned > first.timing.time) continue;
    if (worker.failed_assertion) {
      return Error(worker.rank, Cause::kAssertion,
                   absl::StrCat("rank ", worker.rank,
                                " failed an assertion and returned while rank ",
                                rank, " waited for it"));
    }
    gone.push_back(worker.rank);
  }
  if (!gone.empty()) {
    absl::StrAppend(
        &text, "  ", NameRanks(gone),
        " had already returned. Do all ranks make the same calls?\n");
  }
  // A lost connection says little, so the first real error is added to it.
  const auto later = std::ranges::find_if(
      causes, [](const Failure& each) { return !each.timing.lost_connection; });
  if (later != causes.end()) {
    absl::StrAppend(&text, "  later, rank ", later->worker->rank, " ",
                    later->predicate);
  }
  return Error(rank, first.cause, text);
}

LaunchError TimedOut(const WorkerRecords& records, const NamedStacks& stacks,
                     absl::Duration limit) {
  const bool all_returned =
      std::ranges::all_of(records, &WorkerRecord::HasReturned);
  std::vector<int> late;
  std::vector<int> waiting;
  std::map<std::string, std::vector<int>> by_stack;
  for (const WorkerRecord& worker : records) {
    if (worker.end || (worker.returned && !all_returned)) continue;
    (WaitsForAPeer(FramesOf(worker, stacks)) ? waiting : late)
        .push_back(worker.rank);
    const std::string stack = StackOf(worker, stacks);
    by_stack[!worker.HasStarted()
                 ? absl::StrCat(" never handed control to Lockstep. ",
                                kHandOverAdvice, "\n")
             : stack.empty() ? " gave no stack\n"
                             : " at:\n" + stack]
        .push_back(worker.rank);
  }
  if (late.empty()) late.swap(waiting);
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
