// This file asks the driver, because LibTorch's own functions for these things
// are either missing from 2.10 or need the program to link the CUDA runtime.

#include "lockstep/groups/internal/cuda_graphs.h"

#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/internal/base/process_local.h"

#ifdef LOCKSTEP_TORCH_HAS_CUDA
#include "c10/cuda/CUDAFunctions.h"
#include "c10/cuda/CUDAStream.h"
#endif

namespace lockstep::internal::inline groups {
namespace {

// The value of CUDA_ERROR_NOT_FOUND.
constexpr int kNotInDriver = 500;

// A program that has calls on a GPU has loaded the driver by now.
void* DriverFunction(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver == nullptr ? nullptr : dlsym(driver, name);
}

// Returns the function's CUresult.
template <typename... Arguments>
int CallDriver(void* function, Arguments... arguments) {
  if (function == nullptr) return kNotInDriver;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

void* CurrentCudaStream() {
#ifdef LOCKSTEP_TORCH_HAS_CUDA
  if (c10::cuda::device_count() > 0)
    return c10::cuda::getCurrentCUDAStream().stream();
#endif
  return nullptr;
}

struct CaptureInfo {
  int status = 0;  // It is 0 unless the stream is capturing.
  uint64_t id = 0;
};

CaptureInfo CurrentCapture() {
  CaptureInfo info;
  // The symbol without a suffix has these three parameters in every driver.
  static void* const function = DriverFunction("cuStreamGetCaptureInfo");
  const int result =
      CallDriver(function, CurrentCudaStream(), &info.status, &info.id);
  return result == 0 ? info : CaptureInfo();
}

// The group, side, peer and tag of calls that are paired in their order.
using ReplayChannel = std::tuple<uint64_t, Side, int, int>;

ReplayChannel ChannelOf(const Call& call) {
  return {call.group, call.side, call.peer, call.tag};
}

// The calls of one channel in one graph.
struct CapturedCalls {
  Recorder* recorder = nullptr;
  std::vector<ObservedCall> replays;
};

// Nothing is removed from it, as we cannot see a graph being destroyed.
struct Captures {
  std::mutex mutex;
  // By the id of the capture.
  std::map<std::pair<uint64_t, ReplayChannel>, CapturedCalls> calls;
  std::map<ReplayChannel, int64_t> counts;
};

// This runs on a thread of the driver, where it must not call CUDA or throw.
void PostReplays(void* data) noexcept {
  auto& captured = *static_cast<CapturedCalls*>(data);
  const std::scoped_lock lock(ProcessLocal<Captures>().mutex);
  try {
    for (const ObservedCall& replay : captured.replays) {
      if (const auto observe = call_observer.load()) observe(replay);
      Call call = replay.call;
      captured.recorder->Post(call);
      AddToJournal({.type = JournalEntry::kEnd, .id = call.serial});
      captured.recorder->Announce(nccl_event::Replay{Shortened(call)});
    }
  } catch (const RefusedCall& /*reported*/) {
    captured.replays.clear();
  }
}

}  // namespace

bool IsCapturingGraph() { return CurrentCapture().status != 0; }

void PrepareReplays(Recorder& recorder, const Call& call) {
  auto& captures = ProcessLocal<Captures>();
  const uint64_t id = CurrentCapture().id;
  std::unique_lock lock(captures.mutex);
  const auto [entry, is_new] =
      captures.calls.try_emplace({id, ChannelOf(call)}, &recorder);
  lock.unlock();
  if (!is_new) return;
  if (const int result =
          CallDriver(DriverFunction("cuLaunchHostFunc"), CurrentCudaStream(),
                     &PostReplays, static_cast<void*>(&entry->second));
      result != 0) {
    lock.lock();
    captures.calls.erase(entry);
    throw std::runtime_error(absl::StrCat(
        "Lockstep could not add a host function to the CUDA graph, as "
        "cuLaunchHostFunc() returned ",
        result,
        ". To leave the replays unchecked, capture on all ranks under "
        "lockstep::Allow(lockstep::FailureKind::kCollectiveMismatch)"));
  }
}

void AddToReplays(const ObservedCall& captured) {
  const Call& call = captured.call;
  auto& captures = ProcessLocal<Captures>();
  const uint64_t id = CurrentCapture().id;
  const std::scoped_lock lock(captures.mutex);
  Call& replay =
      captures.calls[{id, ChannelOf(call)}].replays.emplace_back(captured).call;
  // The tags of other calls on NCCL are never negative.
  if (replay.side != Side::kCollective) replay.tag = -1 - call.tag;
  replay.signature.captured = false;
  replay.signature.replay_of = ++captures.counts[ChannelOf(call)];
}

bool MayHaveReplays() {
  auto& captures = ProcessLocal<Captures>();
  const std::scoped_lock lock(captures.mutex);
  return !captures.calls.empty();
}

int AwaitReplays() { return CallDriver(DriverFunction("cuCtxSynchronize")); }

}  // namespace lockstep::internal::inline groups
