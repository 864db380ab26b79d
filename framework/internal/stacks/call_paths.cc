#include "lockstep/internal/stacks/call_paths.h"

#include <unwind.h>

#include <algorithm>

namespace lockstep::internal::inline stacks {
namespace {

constexpr size_t kMaxKnown = 4096;

// This reads the frames of other functions, which sanitizers must not report.
[[gnu::no_sanitize("address", "thread")]] uintptr_t Peek(
    const uintptr_t* place) {
  return *place;
}

}  // namespace

void CallPaths::Path::Add(uintptr_t return_address, uintptr_t stack_pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): where x86-64 keeps it.
  const auto* place = reinterpret_cast<const uintptr_t*>(stack_pointer) - 1;
  // The first address belongs to a call that has returned once unwinding ends,
  // so it cannot be checked later.
  if (!addresses.empty())
    places.push_back(Peek(place) == return_address ? place : nullptr);
  // A return address may belong to the line after the call.
  addresses.push_back(return_address - 1);
}

bool CallPaths::Path::IsCurrent() const {
  // Check the innermost first. Each match proves that the next place is on this
  // stack, and so is safe to read.
  for (size_t i = 0; i < places.size(); ++i) {
    if (Peek(places[i]) != addresses[i + 1] + 1) return false;
  }
  return true;
}

std::vector<uintptr_t> CallPaths::Capture() {
  const void* const top = __builtin_frame_address(0);
  std::unique_lock lock(mutex_);
  for (auto [path, end] = known_.equal_range(top); path != end; ++path) {
    if (path->second.IsCurrent()) return path->second.addresses;
  }
  lock.unlock();

  Path path;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* data) {
        Path& found = *static_cast<Path*>(data);
        const uintptr_t address = _Unwind_GetIP(context);
        if (address != 0) found.Add(address, _Unwind_GetCFA(context));
        return address != 0 && found.addresses.size() < kMaxFrames
                   ? _URC_NO_REASON
                   : _URC_END_OF_STACK;
      },
      &path);
  lock.lock();
  if (known_.size() < kMaxKnown &&
      std::ranges::count(path.places, nullptr) == 0) {
    known_.emplace(top, path);
  }
  return path.addresses;
}

size_t CallPaths::size() {
  const std::scoped_lock lock(mutex_);
  return known_.size();
}

}  // namespace lockstep::internal::inline stacks
