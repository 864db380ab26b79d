#include "lockstep/check/internal/supervisor/thread_watch.h"

#include <algorithm>
#include <utility>

namespace lockstep::internal::inline check {
namespace {

using State = ThreadInfo::State;

// A thread counts as working if it is runnable in this many consecutive looks.
// One is not enough: Gloo's loop wakes every 10 ms, and on a busy machine it
// then waits for a core.
constexpr int kAwakeLooksAtWork = 3;

ThreadRole RoleOf(const ThreadInfo& thread, const KnownThreads& known) {
  const auto found = known.roles.find(thread.id);
  return found == known.roles.end() ? ThreadRole::kProgram : found->second;
}

// Whether only another thread of the rank can wake a thread that is parked. A
// signal handler can post a semaphore, but it cannot complete a future.
bool NeedsAThreadToWake(const ThreadInfo& thread, const KnownThreads& known) {
  return !thread.handles_signals ||
         std::ranges::any_of(known.futures, [&](const AddressRange& future) {
           return future.begin <= thread.futex && thread.futex < future.end;
         });
}

}  // namespace

void ThreadWatch::Look(const std::vector<ThreadInfo>& threads,
                       const KnownThreads& known) {
  std::map<int, Seen> before = std::exchange(seen_, {});
  bool acts = threads.empty();
  bool works = threads.empty();
  bool has_parked_thread = false;
  bool busy_pool = false;
  int busy_workers = 0;
  int64_t ticks = 0;
  for (const ThreadInfo& thread : threads) {
    const auto earlier = before.find(thread.id);
    const bool is_new = earlier == before.end();
    const Seen last = is_new ? Seen{thread} : earlier->second;
    Seen& now = seen_[thread.id] = {
        thread, thread.state == State::kAwake ? last.awake_looks + 1 : 0};
    // Threads that keep waking each other may each be parked when we look.
    const bool unchanged = thread.state == State::kParked &&
                           last.info.state == State::kParked &&
                           thread.sleeps == last.info.sleeps;
    const bool parked = unchanged && !is_new;

    const ThreadRole role = RoleOf(thread, known);
    if (role == ThreadRole::kCompute) {
      busy_pool = busy_pool || !parked;
      continue;
    }
    ticks += thread.cpu_ticks - last.info.cpu_ticks;
    works = works || now.awake_looks >= kAwakeLooksAtWork ||
            (thread.state == State::kSleeping && role != ThreadRole::kBackend);
    if (known.waiting.contains(thread.id) || role == ThreadRole::kBackend)
      continue;

    // A worker may be in the callback of a call that is not checked. In a
    // collective that is stuck, it sleeps on a futex with a timeout.
    if (role == ThreadRole::kGlooWorker) {
      if (!unchanged) ++busy_workers;
      acts = acts || (!unchanged && thread.state != State::kOther);
      continue;
    }

    // Where there are outside events, a parked thread counts as blocked only if
    // it may be in the Future::wait() of a call, which we cannot intercept.
    const bool pooled = role == ThreadRole::kTaskPool;
    if (!parked || !NeedsAThreadToWake(thread, known) ||
        (known.has_outside_events && known.futures.empty() && !pooled)) {
      acts = true;
    }
    has_parked_thread = has_parked_thread || !pooled;
  }
  // A parked thread may be waiting for a busy compute pool, or for a collective
  // that is not checked.
  const bool has_known_wait = !known.waiting.empty() || !known.futures.empty();
  acts = acts || (has_parked_thread && busy_pool) ||
         busy_workers > (has_known_wait ? known.stuck_workers : 0);

  idle_looks_ = acts ? 0 : idle_looks_ + 1;
  quiet_looks_ = works || ticks > 1 ? 0 : quiet_looks_ + 1;
  may_join_a_backend_ = has_parked_thread && known.futures.empty();
}

}  // namespace lockstep::internal::inline check
