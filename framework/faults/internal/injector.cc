#include "lockstep/faults/internal/injector.h"
#include "lockstep/internal/base/own_ids.h"

#include <algorithm>
#include <utility>

namespace lockstep::internal::inline faults {
namespace {

Injector* active = nullptr;
pid_t active_pid = 0;

}  // namespace

Injector::Injector(InjectionPlan injection_plan, int rank, Handler handler)
    : plan_(std::move(injection_plan)),
      rank_(rank),
      handler_(std::move(handler)) {
  for (const PlannedFault& fault : plan_.faults) {
    const PlannedMoment& moment = fault.moment;
    named_counts_[{moment.place == MomentKind::kAfterCall
                       ? MomentKind::kBeforeCall
                       : moment.place,
                   moment.name}] = 0;
  }
}

Injector::Visit Injector::Count(MomentKind place, std::string_view name) {
  const std::scoped_lock lock(mutex_);
  Visit visit{.name = std::string(name), .number = ++counts_[place]};
  if (const auto named = named_counts_.find({place, visit.name});
      named != named_counts_.end()) {
    visit.number_of_name = ++named->second;
  }
  if (std::vector<std::string>& names = first_names_[place];
      names.size() < EventCounts::kMaxNames &&
      std::ranges::count(names, name) == 0) {
    names.push_back(visit.name);
  }
  return visit;
}

bool Injector::IsDue(const PlannedFault& fault, MomentKind place,
                     const Visit& visit) const {
  const PlannedMoment& moment = fault.moment;
  if (fault.has_fired || moment.each || fault.rank != rank_ ||
      moment.place != place)
    return false;
  if (moment.name.empty()) return moment.number == visit.number;
  return moment.name == visit.name && moment.number == visit.number_of_name;
}

void Injector::Reach(MomentKind place, const Visit& visit) {
  const Hold here = {rank_, place, visit.number};
  for (int i = 0; i < std::ssize(plan_.holds); ++i) {
    if (plan_.holds[i] == here)
      Fire({.is_hold = true, .index = i, .name = visit.name});
  }
  for (int i = 0; i < std::ssize(plan_.faults); ++i) {
    const PlannedFault& fault = plan_.faults[i];
    if (!IsDue(fault, place, visit)) continue;
    if (!fault.ActsOnACall()) {
      Fire({.index = i, .name = visit.name});
    } else if (place != MomentKind::kBeforeCall) {
      const std::scoped_lock lock(mutex_);
      armed_.push_back(i);
    }
  }
}

void Injector::Pass(MomentKind place, std::string_view name) {
  Reach(place, Count(place, name));
}

Injector::CallFaults Injector::BeforeCall(std::string_view op,
                                          bool has_payload) {
  CallFaults faults{.call = Count(MomentKind::kBeforeCall, op)};
  Reach(MomentKind::kBeforeCall, faults.call);

  // Returns whether the call can take the fault.
  const auto take = [&](int index) {
    const bool fails = plan_.faults[index].action == PlannedFault::kFailCall;
    std::optional<InjectionRequest>& request =
        fails ? faults.fail : faults.corrupt;
    if (request || (!fails && !has_payload)) return false;
    request = {.index = index, .name = faults.call.name};
    return true;
  };
  for (int i = 0; i < std::ssize(plan_.faults); ++i) {
    const PlannedFault& fault = plan_.faults[i];
    if (fault.ActsOnACall() &&
        IsDue(fault, MomentKind::kBeforeCall, faults.call))
      take(i);
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(armed_, take);
  return faults;
}

EventCounts Injector::event_counts() const {
  const std::scoped_lock lock(mutex_);
  auto counts = counts_;
  auto names = first_names_;
  int64_t swept_calls = counts[MomentKind::kBeforeCall];
  for (const PlannedFault& fault : plan_.faults) {
    if (fault.moment.each && !fault.moment.name.empty())
      swept_calls =
          named_counts_.at({MomentKind::kBeforeCall, fault.moment.name});
  }
  return {.calls = counts[MomentKind::kBeforeCall],
          .syncs = counts[MomentKind::kAfterSync],
          .points = counts[MomentKind::kPoint],
          .call_names = names[MomentKind::kBeforeCall],
          .point_names = names[MomentKind::kPoint],
          .swept_calls = swept_calls};
}

Injector* ActiveInjector() {
  return active != nullptr && active_pid == OwnPid() ? active : nullptr;
}

void Activate(Injector* injector) {
  active = injector;
  active_pid = OwnPid();
}

}  // namespace lockstep::internal::inline faults
