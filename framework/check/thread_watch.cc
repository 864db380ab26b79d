#include "lockstep/check/thread_watch.h"

#include <string_view>
#include <utility>

namespace lockstep::internal {
namespace {

using Rest = ThreadInfo::Rest;

// Gloo's loop wakes every 10 ms, and on a busy machine then waits for a core.
constexpr int kAwakeLooksAtWork = 3;

// While one of these runs a future's callbacks, it has another name.
bool ServesABackend(std::string_view name) {
  return name.starts_with("gloo_") || name == kGlooWorker ||
         name.starts_with("pt_nccl_") || name.starts_with("pt_tcpstore") ||
         name.starts_with("NCCL ") || name == "cuda-EvtHandlr" ||
         name.starts_with("cuda0000");
}

// These may, while the thread that asked for it does something else.
bool RunsTasks(std::string_view name) {
  return name == "pt_thread_pool" || name == "PTThreadPool" ||
         name.starts_with("pt_autograd_");
}

}  // namespace

void ThreadWatch::Look(const std::vector<ThreadInfo>& threads,
                       const KnownThreads& known, const std::set<int>& pools) {
  std::map<int, Seen> before = std::exchange(seen_, {});
  bool acts = threads.empty();
  bool works = threads.empty();
  bool in_future = false;
  bool busy_pool = false;
  int busy_gloo_workers = 0;
  int64_t ticks = 0;
  for (const ThreadInfo& thread : threads) {
    const auto earlier = before.find(thread.id);
    const bool is_new = earlier == before.end();
    const Seen last = is_new ? Seen{thread} : earlier->second;
    Seen& now = seen_[thread.id] = {
        thread, thread.rest == Rest::kAwake ? last.awake_looks + 1 : 0};
    // Threads that keep waking each other may each be parked when we look.
    const bool parked = !is_new && thread.rest == Rest::kParked &&
                        last.info.rest == Rest::kParked &&
                        thread.sleeps == last.info.sleeps;
    if (pools.contains(thread.id) && !ServesABackend(thread.name)) {
      busy_pool = busy_pool || !parked;
      continue;
    }
    if (thread.name == kGlooWorker && !parked) ++busy_gloo_workers;

    ticks += thread.cpu_ticks - last.info.cpu_ticks;
    works = works || now.awake_looks >= kAwakeLooksAtWork ||
            (thread.rest == Rest::kNapping && !ServesABackend(thread.name));
    if (known.waiting.contains(thread.id) || ServesABackend(thread.name)) {
      continue;
    }
    // Future::wait() is out of our sight, but this is how it looks.
    if (!parked || !(known.futures || RunsTasks(thread.name))) acts = true;
    in_future = in_future || !RunsTasks(thread.name);
  }
  // So does a wait for a pool, or for a group that is not checked.
  if (in_future && (busy_pool || busy_gloo_workers > known.collectives)) {
    acts = true;
  }
  idle_looks_ = acts ? 0 : idle_looks_ + 1;
  quiet_looks_ = works || ticks > 1 ? 0 : quiet_looks_ + 1;
}

}  // namespace lockstep::internal
