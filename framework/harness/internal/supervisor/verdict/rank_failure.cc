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
    return {.kind = problem->kind,
            .time = failure.time - absl::Nanoseconds(problem->age_ns),
            .predicate = problem->sentence,
            .whole_sentence = problem->whole_sentence,
            .where = failure.where,
            .lost_connection =
                problem->kind == Kind::kException &&
                std::ranges::any_of(problem->notes, MentionsLostConnection),
            .problem = problem};
  }
  const bool thrown = failure.thrown;
  if (const auto finding = ParseFinding(failure.message); finding && !thrown) {
    return {.kind = finding->kind,
            .time = failure.time,
            .predicate = finding->sentence,
            .whole_sentence = true,
            .where = failure.where,
            .file = failure.file,
            .line = failure.line,
            .detail = {.text = finding->details}};
  }
  return {.kind = thrown ? Kind::kException : Kind::kAssertion,
          .time = failure.time,
          .predicate = absl::StrCat(
              thrown ? "threw " + failure.exception_type : "failed", " in ",
              failure.where),
          .where = failure.where,
          .file = failure.file,
          .line = failure.line,
          .detail = {.text = failure.message, .raw_stack = failure.raw_stack},
          .lost_connection = MentionsLostConnection(failure.message)};
}

std::string WhyNoStack(const RankRecord& rank, int signal) {
  if (signal == SIGKILL) {
    return "SIGKILL cannot be caught. If nobody sent it, memory may have run "
           "out";
  }
  if (rank.fault) return "walking it failed or took too long";
  return "Lockstep's handler did not run. It takes only the signals of faults, "
         "from main() on, unless the test replaced it, blocked the signal or "
         "overflowed a second thread's stack";
}

RankFailure FromEnd(const RankRecord& rank, const RankEnd& end,
                    const std::string& where) {
  const ExitStatus status = end.status;
  RankFailure incident{
      .kind = status.signal != 0 ? Kind::kCrash : Kind::kEarlyExit,
      .time = end.time,
      .predicate = absl::StrCat(status.ToString(), " in ", where),
      .where = where,
      .detail = {.text = rank.last_words,
                 .raw_stack = rank.final_stack.value_or("")},
      // Gloo gets SIGPIPE if it writes to a peer that has just died.
      .lost_connection =
          status.signal == SIGPIPE || MentionsLostConnection(rank.last_words)};
  if (status.signal == 0) {
    incident.predicate +=
        rank.finished ? ", after its verdict" : ", before its verdict";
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
  std::ranges::stable_sort(incidents, {}, &RankFailure::time);
  if (rank.IsAbsent()) {
    // Its end is part of the plan.
  } else if (rank.error) {
    incidents.push_back({.time = rank.error->time,
                         .predicate = rank.error->message,
                         .where = rank.Where()});
  } else if (const std::optional<FatalSignal>& fault = rank.fault) {
    incidents.push_back(FromEnd(
        rank,
        {.status = ExitStatus::Killed(fault->signal), .time = fault->time},
        fault->where));
  } else if (rank.end && !record.WasStopped(rank) && !rank.EndedInOrder()) {
    incidents.push_back(FromEnd(rank, *rank.end, rank.Where()));
  }
  for (RankFailure& incident : incidents) {
    incident.rank = number;
    incident.detail.ranks = {number};
  }
  return incidents;
}

// How long before we heard of it an incident may have closed connections.
absl::Duration HeadStart(const RankFailure& incident, const RankRecord& rank) {
  if (incident.kind == Kind::kAssertion || incident.whole_sentence ||
      incident.problem) {
    return absl::ZeroDuration();
  }
  // The test may have caught it, or a future held it, and thrown it again.
  if (incident.kind == Kind::kException || rank.fault) {
    return absl::Milliseconds(50);
  }
  // Any other end is seen only once the process is gone.
  return absl::InfiniteDuration();
}

// From when on peers may have lost their connection to the rank through its own
// doing.
absl::Duration BlameFrom(const RankRecord& rank,
                         const std::vector<RankFailure>& incidents) {
  absl::Duration time = rank.skip ? rank.skip->time : absl::InfiniteDuration();
  for (const RankFailure& incident : incidents) {
    if (incident.lost_connection) break;
    time = std::min(time, incident.time - HeadStart(incident, rank));
  }
  return time;
}

// A rank that breaks off its test drops its work on the way.
bool IsLeftOver(const RankFailure& incident, const RankRecord& rank) {
  return incident.kind == Kind::kUnwaitedWork &&
         ((rank.first_fatal && *rank.first_fatal <= incident.time) ||
          (rank.skip && rank.skip->time <= incident.time));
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
  std::vector<absl::Duration> blame(size);
  for (int i = 0; i < size; ++i) {
    by_rank[i] = FailuresOf(i, record);
    blame[i] = BlameFrom(record.ranks[i], by_rank[i]);
  }
  const auto peer_to_blame = [&](const RankFailure& incident) {
    for (int i = 0; i < size; ++i) {
      if (i != incident.rank && blame[i] <= incident.time) return true;
    }
    return record.error.has_value();
  };

  const absl::Duration wrong_data = WrongDataTime(record);

  RankFailures sorted;
  for (std::vector<RankFailure>& incidents : by_rank) {
    bool effect = false;
    bool found = false;  // Whether the checker has named a cause.
    for (RankFailure& incident : incidents) {
      const std::optional<Problem>& problem = incident.problem;
      effect = effect || (problem && problem->is_secondary) ||
               (incident.lost_connection && peer_to_blame(incident));
      const bool follows =
          effect || (!problem && (found || incident.time >= wrong_data)) ||
          IsLeftOver(incident, record.ranks[incident.rank]);
      found = found || (problem && !follows);
      effect = effect || (problem && problem->refusal);
      (follows ? sorted.effects : sorted.causes).push_back(std::move(incident));
    }
  }
  return sorted;
}

}  // namespace lockstep::internal::inline verdict
