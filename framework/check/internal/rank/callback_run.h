// Lets a thread wait for the callbacks of a future that run on another thread.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_CALLBACK_RUN_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_CALLBACK_RUN_H_

#include <atomic>
#include <cstdint>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// On NCCL, callbacks run at once on the thread that adds them. On NCCL-on-CPU
// they run later, so that thread waits for them before its next collective.
//
// It waits for as long as they compute or wait for peers. However, they may
// need a lock that the waiting thread holds, which on NCCL they would have had
// already. The thread must then overtake them.
class CallbackRun {
 public:
  // The thread that runs the callbacks calls these before and after.
  void Begin();
  void End();

  // Blocks until End(), and returns true. It does so at once before Begin(),
  // and within the callbacks.
  //
  // Returns false if the callbacks need a mutex that a thread in Await() holds,
  // or have been blocked on anything but a call for `longest_block`.
  bool Await(absl::Duration longest_block);

  // Notes that a collective has gone ahead of the callbacks.
  void NoteOvertaken() { overtaken_ = true; }

  // Whether the calling thread is running callbacks, and whether it is running
  // ones that were overtaken.
  static bool IsOnThisThread();
  static bool IsOvertakenOnThisThread();

 private:
  std::atomic<int> thread_ = 0;  // It is set from Begin() to End().
  std::atomic<bool> overtaken_ = false;
  const CallbackRun* outer_ = nullptr;  // The run within which this one is.
};

// While it lives, callbacks that are blocked count as waiting for a peer if
// they are on the thread that made it, or in the Future::wait() of `future`.
class WaitForPeer {
 public:
  explicit WaitForPeer(AddressRange future = {});
  WaitForPeer(const WaitForPeer&) = delete;
  ~WaitForPeer();

 private:
  int64_t id_ = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_CALLBACK_RUN_H_
