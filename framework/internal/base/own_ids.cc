#include "lockstep/internal/base/own_ids.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace lockstep::internal::inline base {
namespace {

// These are 0 until they have been looked up.
std::atomic<pid_t> known_pid = 0;
thread_local pid_t known_thread = 0;

// The ids are cached only once the handler that clears them in a fork has been
// registered.
const bool kClearedOnFork = pthread_atfork(nullptr, nullptr, [] {
                              known_pid = 0;
                              known_thread = 0;
                            }) == 0;

}  // namespace

pid_t OwnPid() {
  if (!kClearedOnFork) return getpid();
  if (known_pid == 0) known_pid = getpid();
  return known_pid;
}

pid_t OwnThreadId() {
  if (!kClearedOnFork) return gettid();
  if (known_thread == 0) known_thread = gettid();
  return known_thread;
}

}  // namespace lockstep::internal::inline base
