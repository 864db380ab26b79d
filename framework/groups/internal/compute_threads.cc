#include "lockstep/groups/internal/compute_threads.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "ATen/EmptyTensor.h"
#include "ATen/Parallel.h"
#include "ATen/TensorIterator.h"
#include "ATen/core/Tensor.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline groups {
namespace {

// This uses a TensorIterator, because at::parallel_for() is compiled into its
// caller, which may be built without OpenMP.
void OnEachThreadOfTeam(int size, absl::FunctionRef<void()> action) {
  const at::Tensor items = at::detail::empty_cpu({size}, at::kByte);
  at::TensorIterator::borrowing_nullary_op(items).for_each(
      [&](char**, const int64_t*, int64_t, int64_t) { action(); },
      /*grain_size=*/1);
}

}  // namespace

void NoteComputeThreads() {
  thread_local int noted_team = 1;
  thread_local int seen_threads = 0;
  Recorder* const recorder = ActiveRecorder();
  const int team = at::get_num_threads();
  if (recorder == nullptr || team <= noted_team || at::in_parallel_region()) {
    return;
  }
  const int threads = ThreadCount();
  if (std::exchange(seen_threads, threads) == threads) return;
  // Check that the team already exists. Starting one would make a later fork
  // unsafe.
  const pid_t caller = gettid();
  const std::vector<ThreadInfo> all = ThreadsOf(caller);
  const auto own = std::ranges::find(all, caller, &ThreadInfo::id);
  if (own == all.end() ||
      std::ranges::count_if(all, [&](const ThreadInfo& thread) {
        return thread.name == own->name && !recorder->HasRole(thread.id);
      }) < team) {
    return;
  }
  noted_team = team;
  OnEachThreadOfTeam(team, [&] {
    if (gettid() != caller) recorder->AddThread(gettid(), ThreadRole::kCompute);
  });
}

void NoteThreadsOf(ThreadRole role, absl::FunctionRef<void()> start) {
  Recorder* const recorder = ActiveRecorder();
  if (recorder == nullptr) return start();
  std::set<int> before;
  for (const ThreadInfo& thread : ThreadsOf(gettid())) {
    if (thread.id != gettid() && !recorder->HasRole(thread.id)) return start();
    before.insert(thread.id);
  }
  start();
  for (const ThreadInfo& thread : ThreadsOf(gettid())) {
    if (!before.contains(thread.id)) recorder->AddThread(thread.id, role);
  }
}

}  // namespace lockstep::internal::inline groups
