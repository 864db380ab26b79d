#include "lockstep/groups/internal/nccl_calls.h"

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/check/internal/rank/finish.h"
#include "lockstep/check/scopes.h"
#include "lockstep/groups/internal/cuda_graphs.h"
#include "lockstep/internal/base/own_ids.h"

namespace lockstep::internal::inline groups {
namespace {

// Blocks until a call on the CPU has left its stream, and returns its error.
// The program has not waited, so it has not received that error.
std::exception_ptr AwaitOnCpu(const std::shared_ptr<CallState>& call) {
  const Waiting waiting({call}, /*timed=*/false);
  call->real()->synchronize();
  return call->real()->exception();
}

// A program on NCCL ends by waiting for its device, which completes the calls
// that it has not waited for.
void FinishNcclCalls() {
  Recorder* const recorder = ActiveRecorder();
  if (recorder == nullptr) return;
  if (MayHaveReplays()) {
    recorder->Announce(
        nccl_event::Finish{OwnThreadId(), /*replays_may_follow=*/true});
    AwaitReplays();
  }
  recorder->Announce(nccl_event::Finish{OwnThreadId()});
  std::vector<Row> never_started;
  for (const auto& call : CallState::All()) {
    InFlightCall& in_flight = call->in_flight();
    if (!IsNccl(call->family()) || in_flight.ended()) continue;
    const Call& made = in_flight.call();
    const bool is_excused = recorder->plans_faults() || made.allowed != 0 ||
                            recorder->WasAborted(made.group);
    if (made.batched && !call->real() && !is_excused && never_started.empty())
      never_started.push_back(recorder->RowOf(made));
    if (!call->real() || is_excused || made.timed) {
      in_flight.Abandon();
    } else if (call->on_gpu()) {
      call->Settle(nullptr);
    } else {
      call->Settle(AwaitOnCpu(call));
    }
  }
  if (never_started.empty()) return;
  recorder->Report({.kind = Kind::kUnwaitedWork,
                    .sentence = "began a batch and never ended it",
                    .rows = std::move(never_started),
                    .notes = {"call endCoalescing(), which starts its calls"}});
}

}  // namespace

void NcclStreams::Place(Request& request, bool batched) {
  Call& call = request.call;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(joined_, call.group) != call.group) {
    BeforeFinishingCalls(FinishNcclCalls);
    recorder_.Announce(nccl_event::Join{call.group, group_.ranks, group_.mode});
  }
  call.batched = batched;
  call.on_nccl_on_cpu = group_.family == Family::kNcclOnCpu;
  call.signature.captured =
      group_.family == Family::kNccl && IsCapturingGraph();
  call.stream = StreamOf(call, group_.mode);
  request.in_both_modes = group_.mode == NcclMode::kLazyAndEager;
  if (call.side == Side::kCollective) return;
  // On a lazy group, batched calls are paired only with each other.
  call.tag = group_.mode == NcclMode::kLazy && batched ? 1 : 0;
  request.likely_refused |= !batched && call.peer == call.rank;
}

void NcclStreams::Connect(Request& request) {
  const Call& call = request.call;
  const std::scoped_lock lock(mutex_);
  request.makes_communicator = group_.mode == NcclMode::kLazy &&
                               call.stream == kGroupStream &&
                               !std::exchange(has_communicator_, true);
  request.connects = call.side != Side::kCollective &&
                     !request.likely_refused && call.peer != call.rank &&
                     connected_.emplace(call.side, call.peer, call.tag).second;
}

void AwaitEarlierUsesOfBuffers(const Request& request) {
  for (const Use& use : request.uses) {
    const std::optional<Region> region = RegionOf(*use.tensor);
    if (!region) continue;
    for (const auto& conflict :
         InFlightCall::ConflictsWith(*region, use.written)) {
      const Call& earlier = conflict.in_flight->call();
      if (earlier.group != request.call.group) continue;
      const std::shared_ptr<CallState> call =
          CallState::Find(earlier.group, request.call.stream, earlier.serial);
      // A call of the same batch has no work yet, and does race.
      if (!call || !call->real()) continue;
      const std::exception_ptr error = AwaitOnCpu(call);
      error ? call->Settle(error) : call->in_flight().DeliverEarly();
    }
  }
}

bool BlocksIfSynchronous(Family family, const Call& call) {
  return family == Family::kNcclOnCpu ||
         (family == Family::kNccl && call.signature.op == "barrier");
}

void AnnounceCall(const CallState& call, const Request& request) {
  const Call& made = call.in_flight().call();
  Recorder& recorder = call.in_flight().recorder();
  recorder.Announce(
      nccl_event::Issue{OwnThreadId(), Shortened(made), request.rivals});
  if (request.synchronous && !made.batched) {
    recorder.Announce(nccl_event::Await{
        OwnThreadId(), made.serial, BlocksIfSynchronous(call.family(), made)});
  }
}

bool WaitBlocksHost(const CallStates& calls) {
  return std::ranges::any_of(calls, [](const auto& call) {
    const Call& made = call->in_flight().call();
    if (call->family() == Family::kNccl)
      return BlocksIfSynchronous(Family::kNccl, made);
    return call->family() != Family::kNcclOnCpu || made.side != Side::kSend;
  });
}

void AnnounceWait(const CallStates& calls, bool blocks, int thread) {
  if (calls.empty() || !IsNccl(calls[0]->family())) return;
  const InFlightCall& first = calls[0]->in_flight();
  if (ActiveRecorder() != &first.recorder()) return;
  first.recorder().Announce(nccl_event::Await{thread, first.call().serial,
                                              blocks || WaitBlocksHost(calls)});
}

}  // namespace lockstep::internal::inline groups
