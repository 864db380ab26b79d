// The rank's side of fault injection and schedules.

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

// Everything that is to be injected into one run. All ranks get the same plan.
struct InjectionPlan {
  std::vector<PlannedFault> faults;
  Schedule holds;
  uint64_t seed = 0;
  std::vector<int> expected_deaths;  // The ranks named by World::ExpectDeath().
  // Whether another phase follows, so that no rank has to survive this one.
  bool has_next_phase = false;
};

// A fault or a hold whose moment has come.
struct InjectionRequest {
  bool is_hold = false;
  int index = 0;     // The index in InjectionPlan::holds or faults.
  std::string name;  // The name of the call or the point.
};

// Counts the calls, barriers and fault points that a rank passes. When the rank
// reaches a moment that the plan names, the injector calls its handler, which
// asks the supervisor to kill, freeze or delay the rank. Faults that change a
// call are returned to the checking backend, which applies them. This class is
// thread-safe.
class Injector {
 public:
  // Carries out a request, and returns when the calling thread may continue.
  using Handler = std::function<void(const InjectionRequest& request)>;

  // One moment of this rank, numbered among all of its kind and among those
  // with the same name.
  struct Visit {
    std::string name;
    int64_t number = 0;
    int64_t number_of_name = 0;
  };

  // The faults to apply to a call. The caller passes each request to Fire()
  // when it applies it.
  struct CallFaults {
    Visit call;
    std::optional<InjectionRequest> fail;
    std::optional<InjectionRequest> corrupt;
  };

  Injector(InjectionPlan injection_plan, int rank, Handler handler);

  // Notes a moment that is not before or after a call.
  void Pass(MomentKind place, std::string_view name = "");

  CallFaults BeforeCall(std::string_view op, bool has_payload);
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
  // This has only the names that the plan mentions, so it does not grow.
  std::map<std::pair<MomentKind, std::string>, int64_t> named_counts_;
  std::map<MomentKind, std::vector<std::string>> first_names_;
  std::vector<int> armed_;  // Faults that will act on the next suitable call.
};

// Returns this rank's injector. Returns null outside a rank, and in a process
// that a rank has forked.
Injector* ActiveInjector();

// Sets ActiveInjector(). `injector` must never be destroyed.
void Activate(Injector* injector);

}  // namespace lockstep::internal::inline faults

#endif  // LOCKSTEP_FAULTS_INTERNAL_INJECTOR_H_
