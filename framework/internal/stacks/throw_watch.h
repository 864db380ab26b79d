// Shows an exception before its unwinding starts, while the stack of the throw
// is intact and no destructor has had the chance to block.
//
// The runtime first looks for a handler, and asks the type_info of each catch
// clause whether it matches. That of Watched is ours.

#ifndef LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_
#define LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_

#include <typeinfo>

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline stacks {

// Matches nothing. Its destructor is defined nowhere, so that no compiler emits
// a type_info for it.
struct Watched {
  virtual ~Watched();
};

// For a thrown pointer, `object` is that pointer.
using ThrowWatcher =
    absl::FunctionRef<void(const std::type_info& type, void* object)>;

// Is called for each exception that reaches a `catch (const Watched&)`.
inline thread_local const ThrowWatcher* throw_watcher = nullptr;

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_
