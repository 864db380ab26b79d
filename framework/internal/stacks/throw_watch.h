// Shows an exception before its unwinding starts, while the stack of the throw
// is intact and no destructor has had the chance to block.
//
// Before unwinding, the runtime searches for a handler by asking the type_info
// of each catch clause whether it matches. We define the type_info of Watched
// ourselves, and so get called during that search.

#ifndef LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_
#define LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_

#include <typeinfo>

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline stacks {

// A catch clause for this type matches nothing. Its destructor is deliberately
// never defined, so that the compiler emits no type_info for it.
struct Watched {
  virtual ~Watched();
};

// For a thrown pointer, `object` is that pointer.
using ThrowWatcher =
    absl::FunctionRef<void(const std::type_info& type, void* object)>;

// This is called for each exception that reaches a `catch (const Watched&)`.
inline thread_local const ThrowWatcher* throw_watcher = nullptr;

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_THROW_WATCH_H_
