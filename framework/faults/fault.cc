#include "lockstep/faults/fault.h"

#include <algorithm>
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

Moment BeforeEachCall(std::string op) {
  return Moment(
      {.place = MomentKind::kBeforeCall, .name = std::move(op), .each = true});
}
Moment AfterEachCall(std::string op) {
  return Moment(
      {.place = MomentKind::kAfterCall, .name = std::move(op), .each = true});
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

Fault Fault::Restart(int rank, const Moment& moment) {
  return {PlannedFault::kRestart, rank, moment};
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

Fault Fault::InPhase(int phase) const {
  Fault fault = *this;
  fault.plan_.phase = phase;
  return fault;
}

namespace internal::inline faults {

std::string MomentText(const PlannedMoment& moment) {
  const std::string op = moment.name.empty() ? "call" : moment.name;
  const std::string call =
      moment.each ? "each " + op : absl::StrCat(op, " ", moment.number);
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
  constexpr std::string_view kVerbs[] = {
      "kill",   "freeze", "delay", "fail a call of", "corrupt a call of",
      "restart"};
  const bool lasts =
      fault.action == PlannedFault::kDelay ||
      (fault.action == PlannedFault::kFreeze && !fault.IsFinal());
  return absl::StrCat(
      kVerbs[fault.action],
      fault.rank == kEachRank ? " each rank"
                              : absl::StrCat(" rank ", fault.rank),
      " ", MomentText(fault.moment),
      fault.phase.value_or(0) != 0 ? absl::StrCat(" in phase ", *fault.phase)
                                   : "",
      lasts
          ? " for " + absl::FormatDuration(absl::Nanoseconds(fault.nanoseconds))
          : "");
}

bool CanFireIn(int phase, int64_t size, const PlannedFault& fault) {
  return fault.phase.value_or(phase) == phase && fault.rank < size;
}

std::string MistakeIn(const PlannedFault& fault,
                      const std::vector<int64_t>& sizes) {
  constexpr size_t kMaxNameBytes = 200;
  const PlannedMoment& moment = fault.moment;
  if (fault.phase && (*fault.phase < 0 || *fault.phase >= std::ssize(sizes))) {
    return sizes.size() == 1
               ? "the World has no Then(), so its only phase is 0"
               : absl::StrCat("the phases are 0 to ", sizes.size() - 1);
  }
  const int64_t world_size =
      fault.phase ? sizes[*fault.phase] : std::ranges::max(sizes);
  if (fault.rank == kEachRank) {
    if (!moment.each)
      return "kEachRank needs BeforeEachCall() or AfterEachCall()";
  } else if (fault.rank < 0 || fault.rank >= world_size) {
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
