// What went wrong on each rank, and whether that was its own doing.

#ifndef LOCKSTEP_HARNESS_INCIDENT_H_
#define LOCKSTEP_HARNESS_INCIDENT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/record.h"
#include "lockstep/harness/verdict.h"

namespace lockstep::internal {

struct Incident {
  int rank = 0;
  Kind kind = Kind::kError;
  absl::Duration time;
  std::string predicate;        // Completes "rank 1 ...".
  bool whole_sentence = false;  // Unless this is set.
  std::string where;
  std::string file;
  int line = 0;
  Detail detail;
  bool lost_connection = false;
  std::optional<Problem> problem;
};

struct Incidents {
  std::vector<Incident> causes;
  // Lost connections that a peer may have caused, and all that followed on the
  // same rank; likewise all that followed a finding of the checker.
  std::vector<Incident> effects;
};

Incidents FindIncidents(const TestRecord& record);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_INCIDENT_H_
