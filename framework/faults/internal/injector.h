// A rank's side of faults and schedules: counts its moments, and stops at those
// that the script names.

#ifndef LOCKSTEP_FAULTS_INTERNAL_INJECTOR_H_
#define LOCKSTEP_FAULTS_INTERNAL_INJECTOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/faults/fault.h"
#include "lockstep/faults/internal/schedule.h"

namespace lockstep::internal::inline faults {

// For all ranks of one run.
struct InjectionPlan {
  std::vector<PlannedFault> faults;
  Schedule holds;
  uint64_t seed = 0;
  std::vector<int> expected_deaths;  // Those that are to die by themselves.
};

// A fault or a hold whose moment has come.
struct InjectionRequest {
  bool is_hold = false;
  int index = 0;     // In the script.
  std::string name;  // Of the call or the point.
};

// Thread-safe.
class Injector {
 public:
  // Carries out a cue, and returns when the thread may go on.
  using Handler = std::function<void(const InjectionRequest& request)>;

  // A moment, counted in both ways.
  struct Visit {
    std::string name;
    int64_t number = 0;
    int64_t number_of_name = 0;
  };

  // What is to be done to a call. Pass a cue to Fire() as that is done.
  struct Orders {
    Visit call;
    std::optional<InjectionRequest> fail;
    std::optional<InjectionRequest> corrupt;
  };

  Injector(InjectionPlan injection_plan, int rank, Handler handler);

  // For places other than those around a call.
  void Pass(MomentKind place, std::string_view name = "");

  Orders BeforeCall(std::string_view op, bool has_payload);
  void AfterCall(const Visit& call) { Reach(MomentKind::kAfterCall, call); }
  void Fire(const InjectionRequest& request) const { handler_(request); }

  const InjectionPlan& injection_plan() const { return plan_; }
  EventCounts event_counts() const;

 private:
  Visit Count(MomentKind place, std::string_view name);
  void Reach(MomentKind place, const Visit& visit);
  bool IsDue(const PlannedFault& fault, MomentKind place,
             const Visit& visit) const;

  const InjectionPlan plan_;
  const int rank_;
  const Handler handler_;

  mutable std::mutex mutex_;
  std::map<MomentKind, int64_t> counts_;
  // Only of the names in the script, so it does not grow.
  std::map<std::pair<MomentKind, std::string>, int64_t> named_counts_;
  std::map<MomentKind, std::vector<std::string>> first_names_;
  std::vector<int> armed_;  // Faults that wait for a call.
};

// Null outside a rank, and in a process that a rank forked.
Injector* ActiveInjector();

// `injector` must never die.
void Activate(Injector* injector);

}  // namespace lockstep::internal::inline faults

#endif  // LOCKSTEP_FAULTS_INTERNAL_INJECTOR_H_
