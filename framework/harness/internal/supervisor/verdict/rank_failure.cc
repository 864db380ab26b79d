#include "lockstep/harness/internal/supervisor/verdict/rank_failure.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline verdict {
namespace {

RankFailure FromFailure(const Result& failure) {
  if (const std::optional<Problem>& problem = failure.problem) {
    return {
        .kind = problem->kind,
        .timing = {.time = failure.time - absl::Nanoseconds(problem->age_ns),
                   .lost_connection =
                       problem->kind == Kind::kException &&
                       std::ranges::any_of(problem->notes,
                                           MentionsLostConnection)},
        .predicate = problem->sentence,
        .whole_sentence = problem->whole_sentence,
        .where = failure.where,
        .problem = problem};
  }
  const bool thrown = failure.thrown;
  if (const auto finding = ParseFinding(failure.message); finding && !thrown) {
    return {.kind = finding->kind,
            .timing = {failure.time},
            .predicate = finding->sentence,
            .whole_sentence = true,
            .where = failure.where,
            .file = failure.file,
            .line = failure.line,
            .detail = {.text = finding->details}};
  }
  return {.kind = thrown ? Kind::kException : Kind::kAssertion,
          .timing =
              thrown ? FailureTiming::OfException({.message = failure.message},
                                                  failure.time)
                     : FailureTiming{.time = failure.time,
                                     .lost_connection = MentionsLostConnection(
                                         failure.message)},
          .predicate = absl::StrCat(
              thrown ? "threw " + failure.exception_type : "failed", " in ",
              failure.where),
          .where = failure.where,
          .file = failure.file,
          .line = failure.line,
          .detail = {.text = failure.message, .raw_stack = failure.raw_stack}};
}

std::string WhyNoStack(const RankRecord& rank, int signal) {
  if (signal == SIGKILL) {
    return "SIGKILL cannot be caught. If nobody sent it, memory may have run "
           "out";
  }
  if (rank.fatal_signal) return "walking it failed or took too long";
  return "Lockstep's handler did not run. It takes only the signals of faults, "
         "from main() on, unless the test replaced it, blocked the signal or "
         "overflowed a second thread's stack";
}

RankFailure FromDeath(const RankRecord& rank) {
  const auto [status, timing] = rank.GetDeath();
  const std::string where =
      rank.fatal_signal ? rank.fatal_signal_where : rank.Where();
  RankFailure incident{
      .kind = status.signal != 0 ? Kind::kCrash : Kind::kEarlyExit,
      .timing = timing,
      .predicate = absl::StrCat(status.ToString(), " in ", where),
      .where = where,
      .detail = {.text = rank.terminate_reason,
                 .raw_stack = rank.final_stack.value_or("")}};
  if (status.signal == 0) {
    incident.predicate +=
        rank.HasFinished() ? ", after its verdict" : ", before its verdict";
  } else if (!rank.final_stack) {
    incident.detail.why_no_stack = WhyNoStack(rank, status.signal);
  }
  return incident;
}

// In the order in which they happened.
std::vector<RankFailure> FailuresOf(int number, const TestRecord& record) {
  const RankRecord& rank = record.ranks[number];
  std::vector<RankFailure> incidents;
  incidents.reserve(rank.failures.size() + 1);
  bool refused = false;
  for (const Result& failure : rank.failures) {
    const std::optional<Problem>& problem = failure.problem;
    // Its exception has dropped that work.
    if (refused && problem && problem->kind == Kind::kUnwaitedWork) continue;
    refused = refused || (problem && problem->refusal);
    // The refusal was reported before it was thrown.
    if (failure.thrown && absl::StrContains(failure.message, kRefusalWords)) {
      continue;
    }
    incidents.push_back(FromFailure(failure));
  }
  // The checker finds some things only well after they have happened.
  std::ranges::stable_sort(
      incidents, {}, [](const RankFailure& each) { return each.timing.time; });
  if (rank.IsAbsent()) {
    // Its end is part of the plan.
  } else if (rank.error) {
    incidents.push_back({.timing = {rank.error->time, absl::InfiniteDuration()},
                         .predicate = rank.error->message,
                         .where = rank.Where()});
  } else if (rank.fatal_signal ||
             (rank.end && !record.WasStopped(rank) && !rank.EndedInOrder())) {
    incidents.push_back(FromDeath(rank));
  }
  for (RankFailure& incident : incidents) {
    incident.rank = number;
    incident.detail.ranks = {number};
  }
  return incidents;
}

// A rank that breaks off its test drops its work on the way.
bool IsLeftOver(const RankFailure& incident, const RankRecord& rank) {
  return incident.kind == Kind::kUnwaitedWork &&
         ((rank.first_fatal && *rank.first_fatal <= incident.timing.time) ||
          (rank.skip && rank.skip->time <= incident.timing.time));
}

// From when on any rank may have had wrong data, which can break anything. That
// is so after a race. Across nodes it is so after a mismatch too, as the
// backend gets such calls there.
absl::Duration WrongDataTime(const TestRecord& record) {
  absl::Duration time = absl::InfiniteDuration();
  for (const RankRecord& rank : record.ranks) {
    for (const Result& failure : rank.failures) {
      if (!failure.problem) continue;
      const Kind kind = failure.problem->kind;
      if (kind == Kind::kBufferRace ||
          (kind == Kind::kCollectiveMismatch && record.spans_nodes)) {
        time = std::min(time, failure.time);
      }
    }
  }
  return time;
}

}  // namespace

RankFailures FindRankFailures(const TestRecord& record) {
  const int size = static_cast<int>(record.ranks.size());
  std::vector<std::vector<RankFailure>> by_rank(size);
  CauseFinder finder;
  for (int i = 0; i < size; ++i) {
    // A rank that skips leaves its peers as a failed one does.
    if (const auto& skip = record.ranks[i].skip) finder.Add(i, {skip->time});
    by_rank[i] = FailuresOf(i, record);
    for (const RankFailure& incident : by_rank[i])
      finder.Add(i, incident.timing);
  }
  const absl::Duration wrong_data = WrongDataTime(record);

  RankFailures sorted;
  for (std::vector<RankFailure>& incidents : by_rank) {
    bool effect = false;
    bool found = false;  // Whether the checker has named a cause.
    for (RankFailure& incident : incidents) {
      const std::optional<Problem>& problem = incident.problem;
      effect = effect || (problem && problem->is_secondary) ||
               (incident.timing.lost_connection && record.error) ||
               finder.IsConsequence(incident.rank, incident.timing);
      const bool follows =
          effect ||
          (!problem && (found || incident.timing.time >= wrong_data)) ||
          IsLeftOver(incident, record.ranks[incident.rank]);
      found = found || (problem && !follows);
      effect = effect || (problem && problem->refusal);
      (follows ? sorted.effects : sorted.causes).push_back(std::move(incident));
    }
  }
  return sorted;
}

}  // namespace lockstep::internal::inline verdict
