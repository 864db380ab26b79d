// Per-process state that a forked child must not inherit, such as servers,
// sockets and locks.

#ifndef LOCKSTEP_INTERNAL_BASE_PROCESS_LOCAL_H_
#define LOCKSTEP_INTERNAL_BASE_PROCESS_LOCAL_H_

#include <atomic>

#include "lockstep/internal/base/own_ids.h"

namespace lockstep::internal::inline base {

// Returns this process's instance of `T`. A forked child gets a new instance,
// and never touches its parent's. Instances are never destroyed.
template <typename T>
T& ProcessLocal() {
  struct Slot {
    const pid_t pid = OwnPid();
    T value{};
  };
  static std::atomic<Slot*> current = nullptr;
  Slot* slot = current;
  if (slot != nullptr && slot->pid == OwnPid()) return slot->value;
  auto* const fresh = new Slot;
  if (current.compare_exchange_strong(slot, fresh)) return fresh->value;
  delete fresh;
  return slot->value;
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_PROCESS_LOCAL_H_
