#include "lockstep/harness/internal/supervisor/explore.h"

#include <algorithm>
#include <cstdio>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr absl::Duration kProgressInterval = absl::Seconds(5);
// No run for shrinking or confirming starts later than this after the failure.
constexpr absl::Duration kShrinkTime = absl::Seconds(60);
constexpr int kReplays = 3;

class Progress {
 public:
  template <typename... Words>
  void Say(const Words&... words) {
    if (Uptime() < next_) return;
    next_ = Uptime() + kProgressInterval;
    std::puts(absl::StrCat("[ EXPLORE  ] ", words...).c_str());
    std::fflush(stdout);
  }

 private:
  absl::Duration next_ = Uptime() + kProgressInterval;
};

absl::StatusOr<Outcome> RunAndJudge(const Schedule& schedule, RunUnder run) {
  absl::StatusOr<RunResult> result = run(schedule);
  if (!result.ok()) return result.status();
  Verdict verdict = Judge(result->record);
  return Outcome{.run = *std::move(result), .verdict = std::move(verdict)};
}

// Empty unless what failed was not the test.
std::string HarnessErrorOf(const Outcome& outcome) {
  if (const auto& error = outcome.run.record.error) return error->message;
  return outcome.run.out_of_time ? "Bazel's timeout was used up" : "";
}

bool FailsAlike(const Verdict& first, const Verdict& other) {
  const Cause& cause = first.causes.front();
  return std::ranges::any_of(other.causes, [&](const Cause& each) {
    return each.kind == cause.kind && each.file == cause.file &&
           each.line == cause.line;
  });
}

// Replaces the failure by one under as few holds as will do, and says which.
void Simplify(Outcome& failure, RunUnder run, Progress& progress) {
  const absl::Duration deadline = Uptime() + kShrinkTime;
  std::string cut;  // Why no more runs are made.
  const auto fails = [&](const Schedule& schedule) -> std::optional<bool> {
    progress.Say("a schedule fails; trying it with ", schedule.size(),
                 schedule.size() == 1 ? " delay" : " delays");
    if (cut.empty() && Uptime() > deadline) cut = "its time was up";
    if (!cut.empty()) return std::nullopt;
    absl::StatusOr<Outcome> outcome = RunAndJudge(schedule, run);
    cut = outcome.ok() ? HarnessErrorOf(*outcome) : outcome.status().message();
    if (!cut.empty()) return std::nullopt;
    if (!FailsAlike(failure.verdict, outcome->verdict)) return false;
    failure = *std::move(outcome);
    return true;
  };
  const Schedule schedule =
      Shrink(failure.run.record.injection_plan.holds, fails);
  const std::string why_unshrunk = cut;
  int replays = 0;
  int failures = 0;
  while (replays < kReplays) {
    const std::optional<bool> failed = fails(schedule);
    if (!failed) break;
    ++replays;
    failures += *failed ? 1 : 0;
  }

  const std::string holds = HoldsText(failure.run.record);
  const bool by_chance = replays > 0 && failures == 0;
  if (holds.empty()) {
    failure.notes = {"fails without any delay too, though not always"};
  } else {
    failure.notes = {(by_chance ? "in this run, " : "fails when ") + holds};
  }
  if (!why_unshrunk.empty()) {
    failure.notes.push_back(
        "some of the delays may not matter, as shrinking stopped: " +
        why_unshrunk);
  }
  if (replays == 0) return;
  failure.notes.push_back(absl::StrCat(
      "its seed failed again in ", failures, " of ", replays, " replays",
      by_chance ? ", so the test may fail by chance: try --gtest_repeat" : ""));
}

}  // namespace

absl::StatusOr<Outcome> Replay(const Schedule& schedule, RunUnder run) {
  absl::StatusOr<Outcome> outcome = RunAndJudge(schedule, run);
  if (!outcome.ok() || schedule.empty() || outcome->verdict.skip)
    return outcome;
  const std::string holds = HoldsText(outcome->run.record);
  outcome->notes = {
      holds.empty()
          ? "no rank came to a delay of the seed, which may be another test's"
          : "replayed: " + holds};
  return outcome;
}

absl::StatusOr<Outcome> Explore(int count, uint64_t seed, RunUnder run) {
  absl::StatusOr<Outcome> plain = RunAndJudge({}, run);
  if (!plain.ok() || !plain->verdict.causes.empty() || plain->verdict.skip)
    return plain;
  const std::vector<RankRecord>& ranks = plain->run.record.ranks;
  std::vector<EventCounts> event_counts(ranks.size());
  std::ranges::transform(ranks, event_counts.begin(),
                         &RankRecord::event_counts);

  Progress progress;
  for (int i = 0; i < count; ++i) {
    progress.Say(i, " of ", count, " schedules have passed");
    absl::StatusOr<Outcome> outcome =
        RunAndJudge(MakeSchedule(i, event_counts, seed), run);
    const std::string which = absl::StrCat("schedule ", i + 1, " of ", count);
    if (!outcome.ok())
      return absl::AbortedError(
          absl::StrCat("at ", which, ": ", outcome.status().message()));
    if (outcome->verdict.causes.empty()) continue;
    const bool found = HarnessErrorOf(*outcome).empty();
    if (found) Simplify(*outcome, run, progress);
    outcome->schedules = i + 1;
    outcome->notes.push_back((found ? "found in " : "that was at ") + which);
    return outcome;
  }
  plain->schedules = count;
  return plain;
}

}  // namespace lockstep::internal::inline supervisor
