#include "lockstep/harness/internal/supervisor/explore.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/progress.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {
namespace {

// No run for shrinking or confirming starts later than this after the failure.
constexpr absl::Duration kShrinkTime = absl::Seconds(60);
constexpr int kReplays = 3;

bool FailsAlike(const Verdict& first, const Verdict& other) {
  const Cause& cause = first.causes.front();
  return std::ranges::any_of(other.causes, [&](const Cause& each) {
    return each.kind == cause.kind && each.file == cause.file &&
           each.line == cause.line;
  });
}

// Replaces `failure` by a run that fails alike with as few injected delays as
// possible, and describes those delays in its notes.
void Simplify(RunResult& failure, RunVariation run, Progress& progress) {
  const absl::Duration deadline = Uptime() + kShrinkTime;
  std::string
      stop_reason;  // The reason why no more runs are made, if there is one.
  const auto fails = [&](const Schedule& schedule) -> std::optional<bool> {
    progress.Say("a schedule fails; trying it with ", schedule.size(),
                 schedule.size() == 1 ? " delay" : " delays");
    if (stop_reason.empty() && Uptime() > deadline)
      stop_reason = "its time was up";
    if (!stop_reason.empty()) return std::nullopt;
    absl::StatusOr<RunResult> result = run({schedule});
    stop_reason =
        result.ok() ? result->HarnessErrorText() : result.status().message();
    if (!stop_reason.empty()) return std::nullopt;
    if (!FailsAlike(failure.verdict, result->verdict)) return false;
    failure = *std::move(result);
    return true;
  };
  const Schedule schedule = Shrink(failure.record.injection_plan.holds, fails);
  const std::string why_unshrunk = stop_reason;
  int replays = 0;
  int failures = 0;
  while (replays < kReplays) {
    const std::optional<bool> failed = fails(schedule);
    if (!failed) break;
    ++replays;
    failures += *failed ? 1 : 0;
  }

  const std::string holds = HoldsText(failure.Records());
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

// A hold applies in every phase, so each rank gets its largest counts.
std::vector<EventCounts> MostEvents(const RunResult& result) {
  std::vector<EventCounts> most;
  for (const TestRecord* record : result.Records()) {
    most.resize(std::max(most.size(), record->ranks.size()));
    for (size_t i = 0; i < record->ranks.size(); ++i) {
      const EventCounts& own = record->ranks[i].event_counts;
      most[i] = {.calls = std::max(most[i].calls, own.calls),
                 .syncs = std::max(most[i].syncs, own.syncs),
                 .points = std::max(most[i].points, own.points)};
    }
  }
  return most;
}

// A run that skips has not shown that the test survives its variation.
absl::Status SkippedOnly(std::string_view when) {
  return absl::FailedPreconditionError(
      absl::StrCat("the test skipped ", when, ", and not in its plain run"));
}

}  // namespace

absl::StatusOr<RunResult> Explore(int count, uint64_t seed, bool also_spawn,
                                  RunVariation run) {
  absl::StatusOr<RunResult> plain = run({});
  if (!plain.ok() || !plain->Passed()) return plain;
  const std::vector<EventCounts> event_counts = MostEvents(*plain);

  Progress progress;
  for (int i = 0; i < count; ++i) {
    progress.Say(i, " of ", count, " schedules have passed");
    absl::StatusOr<RunResult> result =
        run({MakeSchedule(i, event_counts, seed)});
    const std::string which = absl::StrCat("schedule ", i + 1, " of ", count);
    if (!result.ok())
      return absl::AbortedError(
          absl::StrCat("at ", which, ": ", result.status().message()));
    if (result->verdict.skip) return SkippedOnly("under " + which);
    if (result->Passed()) continue;
    const bool found = result->HarnessErrorText().empty();
    if (found) Simplify(*result, run, progress);
    result->schedules = i + 1;
    result->notes.push_back((found ? "found in " : "that was at ") + which);
    return result;
  }
  if (also_spawn) {
    absl::StatusOr<RunResult> spawned = run({.spawn = true});
    if (!spawned.ok()) return spawned;
    if (spawned->verdict.skip) return SkippedOnly("with spawned ranks");
    if (!spawned->Passed()) {
      spawned->schedules = count;
      spawned->notes = {
          "that was the run with spawned ranks, after all others had passed"};
      return spawned;
    }
  }
  plain->schedules = count;
  return plain;
}

absl::StatusOr<RunResult> ReplaySchedule(const Schedule& schedule,
                                         RunVariation run) {
  absl::StatusOr<RunResult> result = run({schedule});
  if (!result.ok() || result->verdict.skip) return result;
  const size_t reached = HoldsReached(result->Records());
  if (reached == 0) {
    absl::Status unfit = SeedDoesNotFit("no rank came to a delay of the seed");
    if (result->Passed()) return unfit;
    result->verdict.unmet_plans.emplace_back(unfit.message());
    return result;
  }
  result->notes = {"replayed: " + HoldsText(result->Records())};
  if (reached < schedule.size()) {
    result->notes.push_back(
        absl::StrCat("no rank came to ", schedule.size() - reached,
                     " of the seed's ", schedule.size(), " delays"));
  }
  return result;
}

}  // namespace lockstep::internal::inline supervisor
