#include "lockstep/check/internal/rank/callback_run.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline check {
namespace {

constexpr std::chrono::milliseconds kCallbackLookInterval(5);

thread_local const CallbackRun* innermost_run = nullptr;

struct CallbackWaits {
  struct Entry {
    int thread = 0;
    AddressRange future;
  };

  std::mutex mutex;
  std::condition_variable ended;   // Notified as a wait or a run ends.
  std::map<int64_t, Entry> waits;  // By the id of their WaitForPeer.
  int64_t last_id = 0;
  // The futexes on which callbacks were blocked when they were overtaken. A
  // loop would otherwise lose kLongestBlock in each turn.
  std::set<uint64_t> locks;
};

std::optional<ThreadInfo> InfoIfParked(int thread) {
  for (ThreadInfo& each : ThreadsOf(thread)) {
    if (each.id == thread && each.state == ThreadInfo::State::kParked)
      return std::move(each);
  }
  return std::nullopt;
}

// If `parked` waits for a peer, this blocks until that wait has ended, and
// returns true. It has no timeout, so that the supervisor can see a deadlock.
bool AwaitWaitOf(const ThreadInfo& parked) {
  const WaitForPeer own_wait;
  auto& all = ProcessLocal<CallbackWaits>();
  std::unique_lock lock(all.mutex);
  const auto found = std::ranges::find_if(all.waits, [&](const auto& entry) {
    const auto& [thread, future] = entry.second;
    return thread == parked.id ||
           (future.begin <= parked.futex && parked.futex < future.end);
  });
  if (found == all.waits.end()) return false;
  all.ended.wait(lock,
                 [&, id = found->first] { return !all.waits.contains(id); });
  return true;
}

}  // namespace

void CallbackRun::Begin() {
  outer_ = std::exchange(innermost_run, this);
  thread_ = OwnThreadId();
}

void CallbackRun::End() {
  innermost_run = outer_;
  auto& all = ProcessLocal<CallbackWaits>();
  const std::scoped_lock lock(all.mutex);
  thread_ = 0;
  all.ended.notify_all();
}

void CallbackRun::Await() {
  const int thread = thread_;
  if (thread == 0 || thread == OwnThreadId() || overtaken_) return;
  auto& all = ProcessLocal<CallbackWaits>();
  std::optional<ThreadInfo> before;
  absl::Duration blocked_since;
  std::unique_lock lock(all.mutex);
  while (!all.ended.wait_for(lock, kCallbackLookInterval,
                             [&] { return thread_ == 0; })) {
    lock.unlock();
    std::optional<ThreadInfo> now = InfoIfParked(thread);
    if (now && AwaitWaitOf(*now)) now.reset();
    lock.lock();
    if (!now || !before || now->sleeps != before->sleeps) {
      blocked_since = Uptime();
    } else if (all.locks.contains(now->futex) ||
               Uptime() >= blocked_since + kLongestBlock) {
      all.locks.insert(now->futex);
      overtaken_ = true;
      return;
    }
    before = std::move(now);
  }
}

bool CallbackRun::IsOnThisThread() { return innermost_run != nullptr; }

bool CallbackRun::IsOvertakenOnThisThread() {
  for (const CallbackRun* run = innermost_run; run; run = run->outer_) {
    if (run->overtaken_) return true;
  }
  return false;
}

WaitForPeer::WaitForPeer(AddressRange future) {
  const int thread = CallbackRun::IsOnThisThread() ? OwnThreadId() : 0;
  if (thread == 0 && future.begin == future.end) return;
  auto& all = ProcessLocal<CallbackWaits>();
  const std::scoped_lock lock(all.mutex);
  id_ = ++all.last_id;
  all.waits[id_] = {thread, future};
}

WaitForPeer::~WaitForPeer() {
  if (id_ == 0) return;
  auto& all = ProcessLocal<CallbackWaits>();
  const std::scoped_lock lock(all.mutex);
  all.waits.erase(id_);
  all.ended.notify_all();
}

}  // namespace lockstep::internal::inline check
