#include "lockstep/harness/internal/supervisor/fault_controller.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr absl::Duration kNever = absl::InfiniteDuration();

// A single look can miss a thread that wakes another as it goes to sleep.
constexpr int kIdleLooks = 3;
constexpr absl::Duration kLookInterval = absl::Microseconds(500);

}  // namespace

void FaultController::Begin(ReplyFunction reply) {
  Waiter waiter{record_.injections.size() - 1, std::move(reply), kNever};
  if (std::exchange(begun_, record_.injections.size()) ==
      record_.injections.size()) {
    faults_.push_back(std::move(waiter));
    return;
  }
  const FiredInjection& injection = record_.injections.back();
  if (injection.request.is_hold) {
    if (holds_.empty()) held_since_ = last_look_ = Uptime();
    idle_looks_ = 0;
    holds_.push_back(std::move(waiter));
    return;
  }
  const PlannedFault& fault =
      record_.injection_plan.faults[injection.request.index];
  if (fault.Kills()) processes_.Signal({injection.rank}, SIGKILL);
  if (fault.action == PlannedFault::kFreeze)
    processes_.Signal({injection.rank}, SIGSTOP);
  if (!fault.IsFinal())
    waiter.until = Uptime() + absl::Nanoseconds(fault.nanoseconds);
  faults_.push_back(std::move(waiter));
}

absl::Duration FaultController::Advance() {
  absl::Duration next = AdvanceHolds();
  std::erase_if(faults_, [&](const Waiter& waiter) {
    if (waiter.until > Uptime()) {
      next = std::min(next, waiter.until);
      return false;
    }
    const FiredInjection& injection = record_.injections[waiter.injection];
    if (record_.injection_plan.faults[injection.request.index].action ==
        PlannedFault::kFreeze) {
      processes_.Signal({injection.rank}, SIGCONT);
    }
    Release(waiter);
    return true;
  });
  return next;
}

absl::Duration FaultController::AdvanceHolds() {
  if (holds_.empty()) return kNever;
  const absl::Duration now = Uptime();
  if (now < last_look_ + kLookInterval) return last_look_ + kLookInterval;
  time_held_ += now - std::exchange(last_look_, now);
  idle_looks_ = AllIdle() ? idle_looks_ + 1 : 0;
  if (debug_rank_) {
    const std::optional<ProcessInfo> rank =
        InfoOf(record_.ranks[*debug_rank_].pid);
    if (rank && rank->stopped) held_since_ = now;
  }
  if (idle_looks_ >= kIdleLooks || now - held_since_ >= HoldLimit()) {
    const auto first =
        std::ranges::min_element(holds_, {}, [&](const Waiter& each) {
          return record_.injections[each.injection].request.index;
        });
    Release(*first);
    holds_.erase(first);
    held_since_ = now;
    idle_looks_ = 0;
  }
  return Uptime() + kLookInterval;
}

absl::Duration FaultController::HoldLimit() const {
  if (debug_rank_) return kDebuggedHold;
  return time_held_ < kHoldBudget ? kLongestHold : kShortHold;
}

bool FaultController::AllIdle() const {
  const auto is_idle = [](const ThreadInfo& thread) {
    return thread.state == ThreadInfo::State::kParked ||
           thread.state == ThreadInfo::State::kOther;
  };
  for (int rank = 0; rank < std::ssize(record_.ranks); ++rank) {
    if (record_.ranks[rank].end || record_.ranks[rank].IsAbsent()) continue;
    const std::vector<ThreadInfo> threads = processes_.Threads(rank);
    if (threads.empty() || !std::ranges::all_of(threads, is_idle)) return false;
  }
  return true;
}

void FaultController::Release(const Waiter& waiter) {
  record_.injections[waiter.injection].end = Uptime();
  waiter.reply(to_rank::Resume());
}

void FaultController::EndFrozen() {
  for (FiredInjection& injection : record_.injections) {
    if (record_.ranks[injection.rank].absence != Absence::kFrozen ||
        injection.end)
      continue;
    injection.end = Uptime();
    processes_.Signal({injection.rank}, SIGKILL);
  }
}

}  // namespace lockstep::internal::inline supervisor
