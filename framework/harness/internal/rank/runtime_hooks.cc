#include "lockstep/harness/internal/rank/runtime_hooks.h"

#include <dlfcn.h>

#include <exception>
#include <memory>
#include <thread>
#include <typeinfo>
#include <utility>

#include "absl/log/absl_check.h"
#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/check/internal/rank/thread_roles.h"

namespace lockstep::internal::inline rank {
namespace {

template <typename Function>
Function* Original(const char* symbol) {
  void* const found = dlsym(RTLD_NEXT, symbol);
  ABSL_CHECK(found != nullptr) << "libstdc++ has no " << symbol;
  return reinterpret_cast<Function*>(found);
}

// `State` is what a std::thread runs. It is private, so it cannot be named.
template <typename State>
class StateWithRole final : public State {
 public:
  StateWithRole(std::unique_ptr<State> state, ThreadRole role)
      : state_(std::move(state)), role_(role) {}

  // NOLINTNEXTLINE(bugprone-reserved-identifier): libstdc++ chose the name.
  void _M_run() override {
    const ScopedThreadRole role(role_);
    state_->_M_run();
  }

 private:
  const std::unique_ptr<State> state_;
  const ThreadRole role_;
};

template <typename State>
std::unique_ptr<State> WithRole(std::unique_ptr<State> state) {
  const State& original = *state;
  const ThreadRole role = RoleOfThread(typeid(original).name());
  if (role == ThreadRole::kProgram) return state;
  return std::make_unique<StateWithRole<State>>(std::move(state), role);
}

}  // namespace

void LinkRuntimeHooks() {}

}  // namespace lockstep::internal::inline rank

// These are weak, so that a program with a static libstdc++ still links.
// NOLINTBEGIN(bugprone-std-namespace-modification,readability-inconsistent-declaration-parameter-name,performance-unnecessary-value-param)

[[gnu::weak]] void std::thread::_M_start_thread(_State_ptr state,
                                                void (*depend)()) {
  static auto* const start =
      lockstep::internal::Original<void(std::thread*, _State_ptr, void (*)())>(
          "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_"
          "deleteIS1_EEPFvvE");
  start(this, lockstep::internal::WithRole(std::move(state)), depend);
}

[[gnu::weak]] void std::rethrow_exception(std::exception_ptr exception) {
  static auto* const rethrow =
      lockstep::internal::Original<void(std::exception_ptr)>(
          "_ZSt17rethrow_exceptionNSt15__exception_ptr13exception_ptrE");
  lockstep::internal::NoteRethrow(exception, __builtin_return_address(0));
  rethrow(std::move(exception));
  __builtin_unreachable();
}

[[gnu::weak]] std::exception_ptr std::current_exception() noexcept {
  static auto* const current =
      lockstep::internal::Original<std::exception_ptr()>(
          "_ZSt17current_exceptionv");
  std::exception_ptr exception = current();
  lockstep::internal::NoteCapture(exception);
  return exception;
}

// NOLINTEND(bugprone-std-namespace-modification,readability-inconsistent-declaration-parameter-name,performance-unnecessary-value-param)
