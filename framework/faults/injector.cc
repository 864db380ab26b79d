#include "lockstep/faults/injector.h"
#include "lockstep/process/own_ids.h"

#include <algorithm>
#include <utility>

namespace lockstep::internal {
namespace {

Injector* active = nullptr;
pid_t active_pid = 0;

}  // namespace

Injector::Injector(Script script, int rank, Stage stage)
    : script_(std::move(script)), rank_(rank), stage_(std::move(stage)) {
  for (const PlannedFault& fault : script_.faults) {
    const Moment& moment = fault.moment;
    named_counts_[{moment.place == Occasion::kAfterCall ? Occasion::kBeforeCall
                                                        : moment.place,
                   moment.name}] = 0;
  }
}

Injector::Visit Injector::Count(Occasion place, std::string_view name) {
  const std::scoped_lock lock(mutex_);
  Visit visit{.name = std::string(name), .number = ++counts_[place]};
  if (const auto named = named_counts_.find({place, visit.name});
      named != named_counts_.end()) {
    visit.number_of_name = ++named->second;
  }
  if (std::vector<std::string>& names = first_names_[place];
      names.size() < Tally::kMaxNames && std::ranges::count(names, name) == 0) {
    names.push_back(visit.name);
  }
  return visit;
}

bool Injector::IsDue(const PlannedFault& fault, Occasion place,
                     const Visit& visit) const {
  const Moment& moment = fault.moment;
  if (fault.rank != rank_ || moment.place != place) return false;
  if (moment.name.empty()) return moment.number == visit.number;
  return moment.name == visit.name && moment.number == visit.number_of_name;
}

void Injector::Reach(Occasion place, const Visit& visit) {
  const Hold here = {rank_, place, visit.number};
  for (int i = 0; i < std::ssize(script_.holds); ++i) {
    if (script_.holds[i] == here)
      Fire({.is_hold = true, .index = i, .name = visit.name});
  }
  for (int i = 0; i < std::ssize(script_.faults); ++i) {
    const PlannedFault& fault = script_.faults[i];
    if (!IsDue(fault, place, visit)) continue;
    if (!fault.ActsOnACall()) {
      Fire({.index = i, .name = visit.name});
    } else if (place != Occasion::kBeforeCall) {
      const std::scoped_lock lock(mutex_);
      armed_.push_back(i);
    }
  }
}

void Injector::Pass(Occasion place, std::string_view name) {
  Reach(place, Count(place, name));
}

Injector::Orders Injector::BeforeCall(std::string_view op, bool has_payload) {
  Orders orders{.call = Count(Occasion::kBeforeCall, op)};
  Reach(Occasion::kBeforeCall, orders.call);

  // Returns whether the call can take the fault.
  const auto take = [&](int index) {
    const bool fails = script_.faults[index].action == PlannedFault::kFailCall;
    std::optional<Cue>& cue = fails ? orders.fail : orders.corrupt;
    if (cue || (!fails && !has_payload)) return false;
    cue = {.index = index, .name = orders.call.name};
    return true;
  };
  for (int i = 0; i < std::ssize(script_.faults); ++i) {
    const PlannedFault& fault = script_.faults[i];
    if (fault.ActsOnACall() && IsDue(fault, Occasion::kBeforeCall, orders.call))
      take(i);
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(armed_, take);
  return orders;
}

Tally Injector::tally() const {
  const std::scoped_lock lock(mutex_);
  auto counts = counts_;
  auto names = first_names_;
  return {.calls = counts[Occasion::kBeforeCall],
          .syncs = counts[Occasion::kAfterSync],
          .points = counts[Occasion::kPoint],
          .call_names = names[Occasion::kBeforeCall],
          .point_names = names[Occasion::kPoint]};
}

Injector* ActiveInjector() {
  return active != nullptr && active_pid == OwnPid() ? active : nullptr;
}

void Activate(Injector* injector) {
  active = injector;
  active_pid = OwnPid();
}

}  // namespace lockstep::internal
