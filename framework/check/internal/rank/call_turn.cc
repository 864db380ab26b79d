#include "lockstep/check/internal/rank/call_turn.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "absl/time/clock.h"
#include "lockstep/check/internal/rank/hold_budget.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline check {
namespace {

// A hang must be reported within half a second, even after such a hold.
constexpr absl::Duration kLongestCallHold = absl::Milliseconds(200);
constexpr absl::Duration kCallHoldInterval = absl::Microseconds(200);

// Calls with smaller keys go first.
using TurnKey = std::tuple<int, uint64_t, int, int>;

TurnKey TurnKeyOf(const Call& call, int member) {
  const int side = call.side == Side::kReceive ? 0
                   : call.side == Side::kSend  ? 2
                                               : 1;
  const bool ascending =
      call.side == Side::kCollective ? member == 0 : call.side == Side::kSend;
  return {side, call.group, call.peer,
          ascending ? OwnThreadId() : -OwnThreadId()};
}

// The calls of a process pass in rounds. A round begins once the one before it
// has ended and none of its own calls is held any more.
struct Turns {
  std::mutex mutex;
  std::condition_variable changed;
  // The threads of this round and of the next, in the order of their turns.
  std::map<TurnKey, int> round;
  std::map<TurnKey, int> next_round;
  int held = 0;  // How many calls of the next round are held.
  // The threads for which no call is held. They are in a round, or a hold has
  // expired for them, as it does for a heartbeat.
  std::set<int> in_a_round;
  std::set<int> too_slow;
  HoldBudget budget;

  void BeginRoundIfDue() {
    if (round.empty() && held == 0) round = std::exchange(next_round, {});
    changed.notify_all();
  }
};

// Returns the threads of the program that may soon come to a call by
// themselves.
std::set<int> ThreadsOnTheirWay(Recorder& recorder, Turns& turns) {
  std::set<int> found;
  for (const ThreadInfo& thread : ThreadsOf(OwnThreadId())) {
    if ((thread.state == ThreadInfo::State::kAwake ||
         thread.state == ThreadInfo::State::kSleeping) &&
        !recorder.HasRole(thread.id)) {
      found.insert(thread.id);
    }
  }
  const std::scoped_lock lock(turns.mutex);
  std::erase_if(found, [&](int thread) {
    return turns.in_a_round.contains(thread) || turns.too_slow.contains(thread);
  });
  return found;
}

// Returns the threads for which the hold has expired.
std::set<int> HoldCall(Recorder& recorder, Turns& turns) {
  const absl::Duration end = Uptime() + kLongestCallHold;
  // One look can miss a thread that another wakes meanwhile, or that is blocked
  // for a moment, so a second one must confirm it.
  for (int quiet_looks = 0; quiet_looks < 2;) {
    std::set<int> threads = ThreadsOnTheirWay(recorder, turns);
    quiet_looks = threads.empty() ? quiet_looks + 1 : 0;
    if (threads.empty()) continue;
    if (Uptime() >= end) return threads;
    absl::SleepFor(kCallHoldInterval);
  }
  return {};
}

}  // namespace

CallTurn::CallTurn(Recorder& recorder, const Call& call, int member) {
  auto& turns = ProcessLocal<Turns>();
  const TurnKey key = TurnKeyOf(call, member);
  std::unique_lock lock(turns.mutex);
  turns.next_round.emplace(key, OwnThreadId());
  turns.in_a_round.insert(OwnThreadId());
  if (turns.budget.Take(call.site)) {
    ++turns.held;
    lock.unlock();
    std::set<int> too_slow = HoldCall(recorder, turns);
    lock.lock();
    --turns.held;
    turns.budget.GiveBack(call.site, /*expired=*/!too_slow.empty());
    turns.too_slow.merge(too_slow);
  }
  turns.BeginRoundIfDue();
  turns.changed.wait(lock, [&] {
    return !turns.round.empty() && turns.round.begin()->first == key;
  });
  for (const auto& [other, thread] : turns.round) {
    if (other != key) rivals_.push_back(thread);
  }
}

CallTurn::~CallTurn() {
  auto& turns = ProcessLocal<Turns>();
  const std::scoped_lock lock(turns.mutex);
  turns.round.erase(turns.round.begin());
  turns.in_a_round.erase(OwnThreadId());
  turns.BeginRoundIfDue();
}

void CallTurn::Renew() {
  auto& turns = ProcessLocal<Turns>();
  const std::scoped_lock lock(turns.mutex);
  turns.budget.Renew();
  turns.too_slow.clear();
}

}  // namespace lockstep::internal::inline check
