#include "lockstep/check/internal/rank/thread_roles.h"

#include <utility>

#include "absl/strings/strip.h"
#include "lockstep/internal/base/own_ids.h"

namespace lockstep::internal::inline check {
namespace {

// In the mangled name, this prefix is followed by the types of the thread's
// function and of its arguments.
constexpr std::string_view kStatePrefix =
    "NSt6thread11_State_implINS_8_InvokerISt5tupleIJ";

// "MN...E" is a pointer to a member of that class, and "ZN..." is a lambda in
// one of its functions. A thread that is not listed counts as the program's. A
// deadlock may then be found only by the test's timeout, but a false one is
// never reported.
constexpr std::pair<std::string_view, ThreadRole> kFunctions[] = {
    {"MN4c10d16ProcessGroupGlooEFviE", ThreadRole::kGlooWorker},
    {"MN4gloo9transport", ThreadRole::kBackend},
    {"MN4c10d16ProcessGroupNCCL8Watchdog", ThreadRole::kBackend},
    {"MN4c10d16ProcessGroupNCCL16HeartbeatMonitor", ThreadRole::kBackend},
    {"MN4c10d6detail16BackgroundThread", ThreadRole::kBackend},
    {"ZN3c1010ThreadPoolC", ThreadRole::kTaskPool},
    {"MN5torch8autograd6Engine", ThreadRole::kTaskPool},
};

}  // namespace

ThreadRole RoleOfThread(std::string_view state_type) {
  if (absl::ConsumePrefix(&state_type, kStatePrefix)) {
    for (const auto& [function, role] : kFunctions) {
      if (state_type.starts_with(function)) return role;
    }
  }
  return ThreadRole::kProgram;
}

ScopedThreadRole::ScopedThreadRole(ThreadRole role) {
  if (recorder_ != nullptr) id_ = recorder_->AddThread(OwnThreadId(), role);
}

ScopedThreadRole::~ScopedThreadRole() {
  // In a forked child, the entry still belongs to the parent's thread.
  if (recorder_ != nullptr && recorder_ == ActiveRecorder())
    recorder_->Remove(id_);
}

}  // namespace lockstep::internal::inline check
