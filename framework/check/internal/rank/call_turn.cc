#include "lockstep/check/internal/rank/call_turn.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "lockstep/check/internal/rank/hold_budget.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline check {
namespace {

// A call is held for a thread until that thread has slept or computed for this
// long. Longer holds would make the peers' own timeouts fire.
constexpr absl::Duration kLongestWayToCall = absl::Milliseconds(100);
// On a busy machine the thread may also have to wait for a core.
constexpr absl::Duration kLongestCallHold = absl::Milliseconds(400);
constexpr absl::Duration kCallHoldInterval = absl::Microseconds(200);

thread_local bool has_turn = false;

// Calls take their turns in the order of these.
struct Ticket {
  enum Class { kWithoutRivals, kReceive, kCollective, kSend };

  // Calls with the same channel are paired in their order.
  std::tuple<Class, uint64_t, int> channel;
  int place = 0;  // Within the channel.
  int thread = 0;
  const Call* call = nullptr;

  auto operator<=>(const Ticket&) const = default;
};

Ticket TicketOf(const Call& call, int member) {
  const bool collective = call.side == Side::kCollective;
  const bool sends = call.side == Side::kSend;
  // Ranks mostly start their threads in the same order.
  const bool ascending = collective ? member == 0 : sends;
  const int thread = OwnThreadId();
  return {{collective ? Ticket::kCollective
           : sends    ? Ticket::kSend
                      : Ticket::kReceive,
           call.group, call.peer},
          ascending ? thread : -thread,
          thread,
          &call};
}

// Whether a partner that fits one of two calls of a channel fits the other too.
// Compare() cannot tell, as it takes calls of different ranks.
bool AreInterchangeable(const Call& a, const Call& b) {
  const auto key = [&](const Signature& of) {
    const bool collective = a.side == Side::kCollective;
    return std::tie(of.op, collective ? of.tensors : of.flat, of.gives,
                    of.takes, of.options, of.label, of.ignored_tag);
  };
  const KindSet allowed = a.allowed | b.allowed;
  return Has(allowed, Kind::kCollectiveMismatch) ||
         (key(a.signature) == key(b.signature) &&
          (a.signature.order == b.signature.order ||
           Has(allowed, Kind::kStridedTensor)));
}

// The calls of a process pass in rounds. A round begins once the one before it
// has ended and none of its own calls is held any more.
struct Turns {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Ticket> round;
  size_t turn = 0;  // An index in `round`.
  std::vector<Ticket> next_round;
  int held = 0;  // How many calls of the next round are held.
  // The threads for which no call is held. They are in a round, or a hold has
  // expired for them since their last call, as it does for a heartbeat.
  std::set<int> in_a_round;
  std::set<int> too_slow;
  HoldBudget budget;

  void BeginRoundIfDue() {
    if (turn == round.size() && held == 0) {
      round = std::exchange(next_round, {});
      std::ranges::sort(round);
      turn = 0;
    }
    changed.notify_all();
  }
};

// Returns the threads of the program that may soon come to a call by
// themselves.
std::vector<ThreadInfo> ThreadsOnTheirWay(Recorder& recorder, Turns& turns) {
  std::vector<ThreadInfo> threads = ThreadsOf(OwnThreadId());
  std::erase_if(threads, [&](const ThreadInfo& thread) {
    const bool goes_on = thread.state == ThreadInfo::State::kAwake ||
                         thread.state == ThreadInfo::State::kSleeping ||
                         thread.time_left <= kLongestWayToCall;
    return !goes_on || recorder.HasRole(thread.id);
  });
  const std::scoped_lock lock(turns.mutex);
  std::erase_if(threads, [&](const ThreadInfo& thread) {
    return turns.in_a_round.contains(thread.id) ||
           turns.too_slow.contains(thread.id);
  });
  return threads;
}

// Measures for how long a thread has slept or computed since the first look.
class TimeOnTheWay {
 public:
  absl::Duration Look(const ThreadInfo& thread) {
    const absl::Duration now = Uptime();
    const bool asleep = thread.state != ThreadInfo::State::kAwake;
    if (asleep && was_asleep_) slept_ += now - last_look_;
    was_asleep_ = asleep;
    last_look_ = now;
    first_ticks_ = std::min(first_ticks_, thread.cpu_ticks);
    return slept_ + absl::Seconds(thread.cpu_ticks - first_ticks_) /
                        sysconf(_SC_CLK_TCK);
  }

 private:
  int64_t first_ticks_ = INT64_MAX;
  bool was_asleep_ = false;
  absl::Duration last_look_;
  absl::Duration slept_;
};

// Returns the threads for which the hold has expired.
std::set<int> HoldCall(Recorder& recorder, Turns& turns) {
  const absl::Duration end = Uptime() + kLongestCallHold;
  std::map<int, TimeOnTheWay> times;
  std::set<int> too_slow;
  // One look can miss a thread that another wakes meanwhile, or that is blocked
  // for a moment, so a second one must confirm it.
  for (int quiet_looks = 0; quiet_looks < 2;) {
    too_slow.clear();
    ++quiet_looks;
    for (const ThreadInfo& thread : ThreadsOnTheirWay(recorder, turns)) {
      if (times[thread.id].Look(thread) < kLongestWayToCall && Uptime() < end) {
        quiet_looks = 0;
      } else {
        too_slow.insert(thread.id);
      }
    }
    if (quiet_looks == 0) absl::SleepFor(kCallHoldInterval);
  }
  return too_slow;
}

}  // namespace

CallTurn::CallTurn(Recorder& recorder, const Call& call, int member,
                   bool may_have_rivals) {
  auto& turns = ProcessLocal<Turns>();
  const Ticket own = may_have_rivals ? TicketOf(call, member)
                                     : Ticket{.thread = OwnThreadId()};
  std::unique_lock lock(turns.mutex);
  turns.next_round.push_back(own);
  turns.in_a_round.insert(own.thread);
  turns.too_slow.erase(own.thread);
  if (may_have_rivals && turns.budget.Take(call.site)) {
    ++turns.held;
    lock.unlock();
    std::set<int> too_slow = HoldCall(recorder, turns);
    lock.lock();
    --turns.held;
    // An expiry counts against the threads that caused it, and not the site.
    turns.budget.GiveBack(call.site, /*expired=*/false);
    turns.too_slow.merge(too_slow);
  }
  turns.BeginRoundIfDue();
  turns.changed.wait(lock, [&] {
    return turns.turn < turns.round.size() && turns.round[turns.turn] == own;
  });
  has_turn = true;
  if (!may_have_rivals) return;
  can_swap_ =
      std::ranges::count(turns.round, own.channel, &Ticket::channel) > 1;
  for (size_t i = turns.turn + 1; i < turns.round.size(); ++i) {
    const Ticket& rival = turns.round[i];
    rivals_.push_back(rival.thread);
    if (rival.channel == own.channel && !AreInterchangeable(call, *rival.call))
      unlike_rival_ = *rival.call;
  }
}

void CallTurn::End() {
  if (!std::exchange(has_turn, false)) return;
  auto& turns = ProcessLocal<Turns>();
  const std::scoped_lock lock(turns.mutex);
  ++turns.turn;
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
