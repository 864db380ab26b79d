#include "lockstep/faults/fault.h"

#include <string_view>

#include "absl/strings/str_cat.h"

namespace lockstep {

using internal::MomentKind;
using internal::PlannedFault;

Moment BeforeCall(int64_t n) { return Moment({MomentKind::kBeforeCall, n}); }
Moment BeforeCall(std::string op, int64_t n) {
  return Moment({MomentKind::kBeforeCall, n, std::move(op)});
}

Moment AfterCall(int64_t n) { return Moment({MomentKind::kAfterCall, n}); }
Moment AfterCall(std::string op, int64_t n) {
  return Moment({MomentKind::kAfterCall, n, std::move(op)});
}

Moment AtPoint(std::string name, int64_t n) {
  return Moment({MomentKind::kPoint, n, std::move(name)});
}

// An infinite duration becomes kForEver.
Fault::Fault(PlannedFault::Action action, int rank, const Moment& moment,
             absl::Duration duration)
    : plan_{action, rank, moment.internal_plan(),
            absl::ToInt64Nanoseconds(duration)} {}

Fault Fault::Kill(int rank, const Moment& moment) {
  return {PlannedFault::kKill, rank, moment};
}

Fault Fault::Freeze(int rank, const Moment& moment, absl::Duration duration) {
  return {PlannedFault::kFreeze, rank, moment, duration};
}

Fault Fault::Delay(int rank, const Moment& moment, absl::Duration duration) {
  return {PlannedFault::kDelay, rank, moment, duration};
}

Fault Fault::FailCall(int rank, const Moment& moment) {
  return {PlannedFault::kFailCall, rank, moment};
}

Fault Fault::Corrupt(int rank, const Moment& moment) {
  return {PlannedFault::kCorrupt, rank, moment};
}

namespace internal::inline faults {

std::string MomentText(const PlannedMoment& moment) {
  const std::string call = absl::StrCat(
      moment.name.empty() ? "call" : moment.name, " ", moment.number);
  switch (moment.place) {
    case MomentKind::kBeforeCall:
      return "before " + call;
    case MomentKind::kAfterCall:
      return "after " + call;
    case MomentKind::kAfterSync:
      return absl::StrCat("after Sync() ", moment.number);
    case MomentKind::kPoint:
      if (moment.name.empty()) return absl::StrCat("at point ", moment.number);
      return absl::StrCat("at point \"", moment.name, "\"",
                          moment.number == 1
                              ? ""
                              : absl::StrCat(" (pass ", moment.number, ")"));
    case MomentKind::kStart:
      break;
  }
  return "at the start";
}

std::string FaultText(const PlannedFault& fault) {
  constexpr std::string_view kVerbs[] = {"kill", "freeze", "delay",
                                         "fail a call of", "corrupt a call of"};
  const bool lasts =
      fault.action == PlannedFault::kDelay ||
      (fault.action == PlannedFault::kFreeze && !fault.IsFinal());
  return absl::StrCat(
      kVerbs[fault.action], " rank ", fault.rank, " ", MomentText(fault.moment),
      lasts
          ? " for " + absl::FormatDuration(absl::Nanoseconds(fault.nanoseconds))
          : "");
}

std::string MistakeIn(const PlannedFault& fault, int64_t world_size) {
  constexpr size_t kMaxNameBytes = 200;
  const PlannedMoment& moment = fault.moment;
  if (fault.rank < 0 || fault.rank >= world_size) {
    return absl::StrCat("the ranks are 0 to ", world_size - 1);
  }
  if (moment.number < 1) return "calls and points count from 1";
  if (moment.place == MomentKind::kPoint && moment.name.empty())
    return "a point needs a name";
  if (moment.name.size() > kMaxNameBytes) {
    return absl::StrCat("a name has at most ", kMaxNameBytes, " bytes");
  }
  if (fault.nanoseconds < 0) return "its duration is negative";
  if (fault.action == PlannedFault::kDelay &&
      fault.nanoseconds == PlannedFault::kForEver) {
    return "a delay must end. Use Fault::Freeze()";
  }
  return "";
}

}  // namespace internal::inline faults

}  // namespace lockstep
