#include "lockstep/harness/internal/supervisor/explore.h"

#include <algorithm>
#include <cstdio>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/internal/base/clock.h"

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

// Returns why the run failed through no fault of the test, or an empty string.
std::string HarnessErrorOf(const RunResult& result) {
  if (const auto& error = result.record.error) return error->message;
  return result.out_of_time ? "Bazel's timeout was used up" : "";
}

bool FailsAlike(const Verdict& first, const Verdict& other) {
  const Cause& cause = first.causes.front();
  return std::ranges::any_of(other.causes, [&](const Cause& each) {
    return each.kind == cause.kind && each.file == cause.file &&
           each.line == cause.line;
  });
}

// Replaces `failure` by a run that fails alike with as few injected delays as
// possible, and describes those delays in its notes.
void Simplify(RunResult& failure, RunUnder run, Progress& progress) {
  const absl::Duration deadline = Uptime() + kShrinkTime;
  std::string
      stop_reason;  // The reason why no more runs are made, if there is one.
  const auto fails = [&](const Schedule& schedule) -> std::optional<bool> {
    progress.Say("a schedule fails; trying it with ", schedule.size(),
                 schedule.size() == 1 ? " delay" : " delays");
    if (stop_reason.empty() && Uptime() > deadline)
      stop_reason = "its time was up";
    if (!stop_reason.empty()) return std::nullopt;
    absl::StatusOr<RunResult> result = run(schedule);
    stop_reason =
        result.ok() ? HarnessErrorOf(*result) : result.status().message();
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

  const std::string holds = HoldsText(failure.record);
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

absl::StatusOr<RunResult> Explore(int count, uint64_t seed, RunUnder run) {
  absl::StatusOr<RunResult> plain = run({});
  if (!plain.ok() || !plain->verdict.causes.empty() || plain->verdict.skip)
    return plain;
  const std::vector<RankRecord>& ranks = plain->record.ranks;
  std::vector<EventCounts> event_counts(ranks.size());
  std::ranges::transform(ranks, event_counts.begin(),
                         &RankRecord::event_counts);

  Progress progress;
  for (int i = 0; i < count; ++i) {
    progress.Say(i, " of ", count, " schedules have passed");
    absl::StatusOr<RunResult> result = run(MakeSchedule(i, event_counts, seed));
    const std::string which = absl::StrCat("schedule ", i + 1, " of ", count);
    if (!result.ok())
      return absl::AbortedError(
          absl::StrCat("at ", which, ": ", result.status().message()));
    if (result->verdict.causes.empty()) continue;
    const bool found = HarnessErrorOf(*result).empty();
    if (found) Simplify(*result, run, progress);
    result->schedules = i + 1;
    result->notes.push_back((found ? "found in " : "that was at ") + which);
    return result;
  }
  plain->schedules = count;
  return plain;
}

}  // namespace lockstep::internal::inline supervisor
