// Stands between the test program and three functions of libstdc++, to show the
// checker what it has no other way to see:
//
// - std::thread's start, which tells a backend's threads from the program's.
// - std::rethrow_exception(), by which a future throws the error of its call.
// - std::current_exception(), by which Future::then() takes that error back.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RUNTIME_HOOKS_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RUNTIME_HOOKS_H_

namespace lockstep::internal::inline rank {

// Does nothing, but a call of it makes the linker take the hooks.
void LinkRuntimeHooks();

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RUNTIME_HOOKS_H_
