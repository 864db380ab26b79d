// Tells the threads of a backend and of LibTorch from those of the program.
//
// A thread's name is no guide, because a program can choose it and new threads
// inherit it. We use the function that the thread was started with.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_THREAD_ROLES_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_THREAD_ROLES_H_

#include <string_view>

#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// `state_type` is the mangled name of the std::thread::_State that a thread is
// started with, which contains the type of its function.
ThreadRole RoleOfThread(std::string_view state_type);

// Gives the calling thread a role in the call table while the object lives. It
// does nothing if no checker is active.
class ScopedThreadRole {
 public:
  explicit ScopedThreadRole(ThreadRole role);
  ScopedThreadRole(const ScopedThreadRole&) = delete;
  ~ScopedThreadRole();

 private:
  Recorder* const recorder_ = ActiveRecorder();
  SharedCallTable::Id id_ = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_THREAD_ROLES_H_
