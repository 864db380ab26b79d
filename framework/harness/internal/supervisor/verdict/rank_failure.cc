#include "lockstep/harness/internal/supervisor/verdict/rank_failure.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline verdict {
namespace {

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

RankFailure FromDeath(int number, const RankRecord& rank) {
  const auto [status, timing] = rank.GetDeath();
  const std::string where =
      rank.fatal_signal ? rank.fatal_signal_where : rank.Where();
  RankFailure failure{
      .rank = number,
      .finding = {status.signal != 0 ? Kind::kCrash : Kind::kEarlyExit,
                  absl::StrCat(status.ToString(), " in ", where),
                  rank.terminate_reason},
      .timing = timing,
      .where = where,
      .raw_stack = rank.final_stack.value_or("")};
  if (status.signal == 0) {
    failure.finding.sentence +=
        rank.HasFinished() ? ", after its verdict" : ", before its verdict";
  } else if (!rank.final_stack) {
    failure.why_no_stack = WhyNoStack(rank, status.signal);
  }
  return failure;
}

// Returns the failures of one rank in the order in which they happened.
std::vector<RankFailure> FailuresOf(int number, const TestRecord& record) {
  const RankRecord& rank = record.ranks[number];
  std::vector<RankFailure> failures;
  bool refused = false;
  for (const RankFailure& failure : rank.failures) {
    // The exception for a refused call drops the rank's work as it unwinds.
    if (refused && failure.from_checker &&
        failure.finding.kind == Kind::kUnwaitedWork)
      continue;
    refused = refused || failure.finding.refusal;
    if (!failure.already_reported) failures.push_back(failure);
  }
  // The checker finds some failures only well after they have happened.
  SortByTime(failures);
  if (rank.IsAbsent()) return failures;  // Its end is part of the plan.
  if (rank.error) {
    failures.push_back({.rank = number,
                        .finding = {.sentence = rank.error->message},
                        .timing = {rank.error->time, absl::InfiniteDuration()},
                        .where = rank.Where()});
  } else if (rank.fatal_signal ||
             (rank.end && !record.WasStopped(rank) && !rank.EndedInOrder())) {
    failures.push_back(FromDeath(number, rank));
  }
  return failures;
}

// Returns whether the failure is work that the rank dropped because it had
// already left its test, by a fatal failure or a skip.
bool IsLeftOver(const RankFailure& failure, const RankRecord& rank) {
  const absl::Duration time = failure.timing.time;
  return failure.finding.kind == Kind::kUnwaitedWork &&
         ((rank.first_fatal && *rank.first_fatal <= time) ||
          (rank.skip && rank.skip->time <= time));
}

// Returns from when on any rank may have had wrong data, which can break
// anything. That is the case after a race. Across nodes it is also the case
// after a mismatch, because the backend gets mismatched calls there.
absl::Duration WrongDataTime(const TestRecord& record) {
  absl::Duration time = absl::InfiniteDuration();
  for (const RankRecord& rank : record.ranks) {
    for (const RankFailure& failure : rank.failures) {
      const Finding& finding = failure.finding;
      if (failure.from_checker &&
          (finding.kind == Kind::kBufferRace ||
           (finding.kind == Kind::kCollectiveMismatch && record.spans_nodes))) {
        time = std::min(
            time, failure.timing.time + absl::Nanoseconds(finding.age_ns));
      }
    }
  }
  return time;
}

}  // namespace

void SortByTime(std::vector<RankFailure>& failures) {
  std::ranges::stable_sort(failures, {}, [](const RankFailure& failure) {
    return failure.timing.time;
  });
}

RankFailures FindRankFailures(const TestRecord& record) {
  const int size = static_cast<int>(record.ranks.size());
  std::vector<std::vector<RankFailure>> by_rank(size);
  CauseFinder finder;
  for (int i = 0; i < size; ++i) {
    // A rank that skips leaves its peers behind, just as a failed one does.
    if (const auto& skip = record.ranks[i].skip) finder.Add(i, {skip->time});
    by_rank[i] = FailuresOf(i, record);
    for (const RankFailure& failure : by_rank[i]) finder.Add(i, failure.timing);
  }
  const absl::Duration wrong_data = WrongDataTime(record);

  RankFailures sorted;
  for (int i = 0; i < size; ++i) {
    bool only_consequences =
        false;  // Applies to the rank's remaining failures.
    bool checker_has_cause = false;
    for (RankFailure& failure : by_rank[i]) {
      const FailureTiming& timing = failure.timing;
      only_consequences |= failure.finding.is_secondary ||
                           (timing.lost_connection && record.error) ||
                           finder.IsConsequence(i, timing);
      const bool is_consequence =
          only_consequences ||
          (!failure.from_checker &&
           (checker_has_cause || timing.time >= wrong_data)) ||
          IsLeftOver(failure, record.ranks[i]);
      checker_has_cause |= failure.from_checker && !is_consequence;
      only_consequences |= failure.finding.refusal;
      (is_consequence ? sorted.consequences : sorted.causes)
          .push_back(std::move(failure));
    }
  }
  return sorted;
}

}  // namespace lockstep::internal::inline verdict
