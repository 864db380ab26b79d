#include "lockstep/harness/policy.h"

#include <algorithm>
#include <map>
#include <vector>

#include "lockstep/process/text.h"

namespace lockstep::internal {
namespace {

constexpr absl::Duration kNever = absl::InfiniteDuration();

bool IsRunning(const RankRecord& rank) {
  return !rank.finished && !rank.end && !rank.error;
}

// When the rank ended in a way that fails the test.
absl::Duration DeathTime(const RankRecord& rank) {
  if (rank.error) return rank.error->time;
  if (!rank.end || rank.EndedInOrder()) return kNever;
  return rank.end->time;
}

bool HasLeftTheBody(const RankRecord& rank) {
  return rank.first_fatal || rank.skip;
}

// Whether all ranks that still run wait at a barrier that cannot be passed.
bool StuckAtBarrier(const TestRecord& record) {
  bool any = false;
  for (const RankRecord& rank : record.ranks) {
    if (IsRunning(rank) && !rank.barrier) return false;
    any = any || IsRunning(rank);
  }
  return any && !PassBarrier(record);
}

}  // namespace

std::optional<std::string> PassBarrier(const TestRecord& record) {
  std::map<std::string, std::vector<int>> ranks_by_call;
  bool one_phase = true;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (!rank.barrier || !IsRunning(rank)) return std::nullopt;
    ranks_by_call[*rank.barrier].push_back(i);
    one_phase = one_phase && rank.phase == record.ranks[0].phase;
  }
  // The teardown of a rank that broke off must not pair with a peer's body.
  const bool broke_off = std::ranges::any_of(record.ranks, HasLeftTheBody);
  if (broke_off && (!one_phase || ranks_by_call.size() > 1)) {
    return std::nullopt;
  }
  if (ranks_by_call.size() == 1) return "";
  return "all ranks must make the same call here, but " +
         NameRanksByKey(ranks_by_call, "called");
}

bool AllFinished(const TestRecord& record) {
  return std::ranges::all_of(record.ranks, [](const RankRecord& rank) {
    return rank.finished.has_value();
  });
}

bool AnyFailed(const TestRecord& record) {
  return std::ranges::any_of(record.ranks, [](const RankRecord& rank) {
    return !rank.failures.empty() || DeathTime(rank) != kNever;
  });
}

absl::Duration GiveUpTime(const TestRecord& record) {
  const bool any_skipped = std::ranges::any_of(
      record.ranks,
      [](const RankRecord& rank) { return rank.skip.has_value(); });
  if ((any_skipped || AnyFailed(record)) && StuckAtBarrier(record)) {
    return absl::ZeroDuration();
  }

  const bool any_running = std::ranges::any_of(record.ranks, IsRunning);
  // Ranks that have all failed may tear down until the first is done.
  const bool any_unaware =
      std::ranges::any_of(record.ranks, [](const RankRecord& rank) {
        return IsRunning(rank) && !rank.first_fatal;
      });
  absl::Duration first_loss = kNever;
  absl::Duration last_news = -kNever;
  for (const RankRecord& rank : record.ranks) {
    const absl::Duration fatal = rank.first_fatal.value_or(kNever);
    const absl::Duration finished = rank.finished.value_or(kNever);
    first_loss =
        std::min({first_loss, DeathTime(rank), any_unaware ? fatal : kNever,
                  any_running && !rank.failures.empty() ? finished : kNever});
    for (const absl::Duration time : {DeathTime(rank), fatal, finished}) {
      if (time != kNever) last_news = std::max(last_news, time);
    }
  }
  if (first_loss == kNever) return kNever;
  return std::min(last_news + kGrace, first_loss + kLongestGrace);
}

absl::Duration EarlyExitTime(const RankRecord& rank) {
  if (!rank.skip || !rank.finished || rank.may_exit) return kNever;
  return *rank.finished + kGrace;
}

absl::Duration ProcessAllowance(int world_size, Backend backend, bool spawn) {
  // A CUDA context and an NCCL communicator take seconds each.
  return absl::Seconds(backend == Backend::kGloo ? 3 : 60) +
         world_size * (spawn ? absl::Seconds(1) : absl::Milliseconds(50));
}

absl::Duration LatestDeadline(absl::Duration now, absl::Duration kill_time) {
  return kill_time - std::clamp((kill_time - now) / 3, absl::Milliseconds(500),
                                absl::Seconds(5));
}

}  // namespace lockstep::internal
