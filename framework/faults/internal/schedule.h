// Schedules that hold ranks back: their text, how they are made, and how they
// are shrunk. All of it is pure.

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

// The rank waits there until the others have got as far as they can.
struct Hold {
  int rank = 0;
  MomentKind place = MomentKind::kStart;
  int64_t number = 1;  // Among all of the rank's moments at such a place.

  bool operator==(const Hold&) const = default;
};

// Of several ranks that are held, the one whose hold comes first here goes on
// first.
using Schedule = std::vector<Hold>;

inline constexpr size_t kMaxHolds = 256;

// "r0.after2,r1.start". Users keep these in bug reports, so a text must mean
// the same in every later release.
std::string ScheduleText(const Schedule& schedule);

// Nothing for a text that is no schedule of 1 to kMaxHolds holds.
std::optional<Schedule> ParseSchedule(std::string_view text);

// How many moments of each kind a rank has had.
struct EventCounts {
  static constexpr size_t kMaxNames = 12;

  int64_t calls = 0;
  int64_t syncs = 0;
  int64_t points = 0;
  // The first that differ.
  std::vector<std::string> call_names;
  std::vector<std::string> point_names;
};

// The first schedules make each rank in turn the straggler, which is held at
// all its moments, or at 32 of each kind. Later ones hold any ranks at random.
Schedule MakeSchedule(int index, const std::vector<EventCounts>& ranks,
                      uint64_t seed);

// Leaves out holds while `fails` stays true, until no single one can go.
// `fails` returns nothing to end the search early.
Schedule Shrink(Schedule schedule,
                absl::FunctionRef<std::optional<bool>(const Schedule&)> fails);

}  // namespace lockstep::internal::inline faults

#endif  // LOCKSTEP_FAULTS_INTERNAL_SCHEDULE_H_
