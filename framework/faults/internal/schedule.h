// Pure functions that print, parse, generate and shrink schedules. A schedule
// is a list of moments at which ranks are held back.

#ifndef LOCKSTEP_FAULTS_INTERNAL_SCHEDULE_H_
#define LOCKSTEP_FAULTS_INTERNAL_SCHEDULE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/faults/fault.h"

namespace lockstep::internal::inline faults {

// A moment at which a rank waits until the other ranks have got as far as they
// can.
struct Hold {
  int rank = 0;
  MomentKind place = MomentKind::kStart;
  int64_t number = 1;  // Counts the rank's moments of this kind, from 1.

  bool operator==(const Hold&) const = default;
};

// If several ranks are held at once, the one whose hold comes first in the
// schedule is released first.
using Schedule = std::vector<Hold>;

inline constexpr size_t kMaxHolds = 256;

// Returns a text such as "r0.after2,r1.start". Users keep these in bug reports,
// so a text must mean the same in every later release.
std::string ScheduleText(const Schedule& schedule);

// Returns nullopt unless `text` is a schedule of 1 to kMaxHolds holds.
std::optional<Schedule> ParseSchedule(std::string_view text);

// The one call at which a run has the fault that its test tries at each call.
struct FaultSite {
  int rank = 0;
  int64_t number =
      1;  // Counts the calls that the fault's moment names, from 1.
  int phase = 0;

  bool operator==(const FaultSite&) const = default;
};

// Returns a text such as "r1.fault3" or "r1.fault3.phase1". It too must mean
// the same in every later release.
std::string FaultSiteText(const FaultSite& site);
std::optional<FaultSite> ParseFaultSite(std::string_view text);

// How many moments of each kind a rank has had.
struct EventCounts {
  static constexpr size_t kMaxNames = 12;

  int64_t calls = 0;
  int64_t syncs = 0;
  int64_t points = 0;
  // The first kMaxNames distinct names.
  std::vector<std::string> call_names;
  std::vector<std::string> point_names;
  int64_t swept_calls = 0;  // Those that a fault at each call names.
};

// Returns schedule number `index`. The first schedules make each rank in turn
// the straggler, which is held at all its moments, or at 32 of each kind if it
// has more. Later schedules hold randomly chosen ranks.
Schedule MakeSchedule(int index, const std::vector<EventCounts>& ranks,
                      uint64_t seed);

// Removes holds as long as `fails` stays true, until no single hold can be
// removed. `fails` may return nullopt to end the search early.
Schedule Shrink(Schedule schedule,
                absl::FunctionRef<std::optional<bool>(const Schedule&)> fails);

}  // namespace lockstep::internal::inline faults

#endif  // LOCKSTEP_FAULTS_INTERNAL_SCHEDULE_H_
