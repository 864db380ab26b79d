#include "lockstep/check/internal/rank/callback_run.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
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
  std::set<int> awaiting;  // The threads in CallbackRun::Await().
};

// If `thread` waits for a peer, this blocks until that wait has ended, and
// returns true. It has no timeout, so that the supervisor can see a deadlock.
bool AwaitWaitOf(const ThreadInfo& thread, std::unique_lock<std::mutex>& lock) {
  auto& all = ProcessLocal<CallbackWaits>();
  const auto found = std::ranges::find_if(all.waits, [&](const auto& entry) {
    const auto& [waiter, future] = entry.second;
    return waiter == thread.id ||
           (future.begin <= thread.futex && thread.futex < future.end);
  });
  if (found == all.waits.end()) return false;
  all.ended.wait(lock,
                 [&, id = found->first] { return !all.waits.contains(id); });
  return true;
}

// The futex of a mutex is its first field. For any other futex this returns a
// meaningless number. The memory may be gone by now.
int OwnerOfMutex(uint64_t futex) {
  int owner = 0;
  ReadMemory(OwnPid(), futex + offsetof(pthread_mutex_t, __data.__owner),
             &owner, sizeof(owner));
  return owner;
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

bool CallbackRun::Await(absl::Duration longest_block) {
  const int thread = thread_;
  if (thread == 0 || thread == OwnThreadId()) return true;
  if (overtaken_) return false;
  // If this thread is in callbacks too, those who wait for it need not look.
  const WaitForPeer own_wait;
  auto& all = ProcessLocal<CallbackWaits>();
  std::unique_lock lock(all.mutex);
  all.awaiting.insert(OwnThreadId());
  const absl::Cleanup leave = [&] { all.awaiting.erase(OwnThreadId()); };
  std::optional<ThreadInfo> blocked;
  absl::Duration blocked_since;
  while (!all.ended.wait_for(lock, kCallbackLookInterval,
                             [&] { return thread_ == 0; })) {
    lock.unlock();
    const ThreadInfo now = InfoOfThread(OwnPid(), thread);
    lock.lock();
    if (AwaitWaitOf(now, lock) || now.state == ThreadInfo::State::kAwake ||
        now.state == ThreadInfo::State::kSleeping) {
      blocked.reset();
    } else if (!blocked || blocked->sleeps != now.sleeps) {
      blocked = now;
      blocked_since = Uptime();
    } else if (all.awaiting.contains(OwnerOfMutex(now.futex)) ||
               Uptime() >= blocked_since + longest_block) {
      return thread_ == 0;
    }
  }
  return true;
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
