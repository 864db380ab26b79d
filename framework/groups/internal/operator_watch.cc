// Without this, RecordFunction::inputs() checks a flag that a release build of
// LibTorch never sets, and throws.
#ifndef NDEBUG
#define NDEBUG
#endif

#include "lockstep/groups/internal/operator_watch.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ATen/ops/from_blob.h"
#include "ATen/record_function.h"
#include "absl/strings/match.h"
#include "c10/core/GradMode.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/groups/internal/operator_effects.h"
#include "lockstep/groups/internal/shadows.h"
#include "lockstep/groups/internal/type_text.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline groups {
namespace {

using Conflicts = std::vector<InFlightCall::Conflict>;
using Inputs = c10::ArrayRef<const c10::IValue>;

struct Race {
  std::shared_ptr<InFlightCall> in_flight;
  std::string argument;  // "float32[4]"
  bool writes = false;
};

// An operator from outside ATen may itself wait for a call. So its apparent
// races are kept here, and reported only if the call is still in flight when
// the operator ends.
struct SuspectedRaces : at::ObserverContext {
  std::vector<Race> races;
};

// The ATen operator that the program called directly. Reports name this one.
thread_local const at::RecordFunction* outermost = nullptr;
// The running operator whose arguments have been checked. The operators that it
// calls need no check of their own.
thread_local const at::RecordFunction* judged = nullptr;

std::optional<c10::OperatorHandle> OperatorOf(const at::RecordFunction& call) {
  const std::optional<c10::OperatorName> name = call.operator_name();
  return name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
}

// The cache is keyed by the address of the name. For an ATen operator that is
// in its schema, which is never freed.
const OperatorEffects* CachedEffectsOf(const at::RecordFunction& call) {
  thread_local std::unordered_map<const char*, OperatorEffects> known;
  const char* const name = call.name();
  if (const auto found = known.find(name); found != known.end())
    return &found->second;
  const std::optional<c10::OperatorHandle> op = OperatorOf(call);
  return op ? &(known[name] = EffectsOf(*op)) : nullptr;
}

// Whether an operator that picks elements of `tensor` picks any in flight. For
// a read on the CPU, it is run on an image of the tensor in which only those
// are not zero. A write to some of the elements is left to the checksum.
bool PicksAny(const at::RecordFunction& call, Inputs inputs,
              const at::Tensor& tensor, const Region& region,
              const Conflicts& conflicts, bool writes) {
  std::string in_flight(region.extent(), 0);
  for (const InFlightCall::Conflict& each : conflicts)
    each.buffer->region.MarkIn(region, in_flight.data());
  std::string with_the_rest = in_flight;
  region.MarkIn(region, with_the_rest.data());
  if (with_the_rest == in_flight) return true;
  if (writes || !tensor.is_cpu()) return false;

  const c10::OperatorHandle op = OperatorOf(call).value();
  std::vector<c10::IValue> stack(inputs.begin(), inputs.end());
  stack[0] = at::from_blob(in_flight.data(), tensor.sizes(), tensor.strides(),
                           tensor.scalar_type());
  for (size_t i = 1; i < stack.size(); ++i) {
    if (op.schema().arguments()[i].is_out())
      stack[i] = stack[i].toTensor().new_empty({0});
  }
  try {
    const c10::NoGradGuard no_grad;
    op.callBoxed(stack);
  } catch (const c10::Error& /*the_real_call_throws_it_too*/) {
    return false;
  }
  return stack[0]
      .toTensor()
      .flatten()
      .contiguous()
      .view(at::kByte)
      .any()
      .item<bool>();
}

std::vector<Race> FindRaces(const at::RecordFunction& call,
                            const OperatorEffects& effects) {
  // A boxed call shows the interpreter's whole stack, with the arguments last.
  const size_t count = effects.arguments.size();
  if (call.inputs().size() < count) return {};
  const Inputs inputs = call.inputs().slice(call.inputs().size() - count);

  std::vector<Race> races;
  for (size_t i = 0; i < count; ++i) {
    if (effects.arguments[i] == Effect::kNone) continue;
    const bool writes = effects.arguments[i] == Effect::kWrite;
    const auto check = [&](const c10::IValue& value) {
      if (!value.isTensor()) return;
      const at::Tensor& tensor = value.toTensor();
      const std::optional<Region> region = RegionOf(tensor);
      if (!region) return;
      const Conflicts conflicts = InFlightCall::ConflictsWith(*region, writes);
      if (conflicts.empty() ||
          (i == 0 && effects.picks_elements &&
           !PicksAny(call, inputs, tensor, *region, conflicts, writes))) {
        return;
      }
      races.push_back({conflicts[0].in_flight, TypeText(tensor), writes});
    };
    if (inputs[i].isList()) {
      std::ranges::for_each(inputs[i].toListRef(), check);
    } else {
      check(inputs[i]);
    }
  }
  return races;
}

std::unique_ptr<at::ObserverContext> OnStartOfOther(
    const at::RecordFunction& call) {
  // The checker sees c10d's operators anyway, when they reach the backend.
  if (absl::StrContains(call.name(), "c10d")) return nullptr;
  const std::optional<c10::OperatorHandle> op = OperatorOf(call);
  if (!op) return nullptr;
  auto suspected = std::make_unique<SuspectedRaces>();
  suspected->races = FindRaces(call, EffectsOf(*op));
  return suspected;
}

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& call) {
  if (judged != nullptr || ActiveRecorder() == nullptr) return nullptr;
  if (!absl::StartsWith(call.name(), "aten::")) return OnStartOfOther(call);

  if (outermost == nullptr) outermost = &call;
  const OperatorEffects* const effects = CachedEffectsOf(call);
  if (effects == nullptr || effects->arguments.empty()) return nullptr;
  judged = &call;
  for (const Race& race : FindRaces(call, *effects))
    race.in_flight->ReportUse(outermost->name(), race.argument, race.writes);
  if (effects->calls_others) judged = nullptr;
  return nullptr;
}

void OnEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (outermost == &call) outermost = nullptr;
  if (judged == &call) judged = nullptr;
  if (context == nullptr) return;
  for (const Race& race : static_cast<SuspectedRaces*>(context)->races) {
    if (!race.in_flight->ended())
      race.in_flight->ReportUse(call.name(), race.argument, race.writes);
  }
}

struct Watches {
  std::mutex mutex;
  int64_t count = 0;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

}  // namespace

OperatorWatch::OperatorWatch() {
  auto& watches = ProcessLocal<Watches>();
  const std::scoped_lock lock(watches.mutex);
  if (watches.count++ > 0) return;
  static const at::RecordFunctionCallback callback =
      at::RecordFunctionCallback(OnStart, OnEnd)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION});
  watches.callback = at::addGlobalCallback(callback);
}

OperatorWatch::~OperatorWatch() {
  auto& watches = ProcessLocal<Watches>();
  const std::scoped_lock lock(watches.mutex);
  if (watches.count == 0) return;  // It was made before a fork.
  if (--watches.count == 0) at::removeCallback(watches.callback);
}

}  // namespace lockstep::internal::inline groups
