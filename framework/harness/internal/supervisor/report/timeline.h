// Writes what the ranks did in Chrome's trace format, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_TIMELINE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_TIMELINE_H_

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/check/internal/common/journal.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"

namespace lockstep::internal::inline report {

// Returns the trace. Each rank is a process with one lane, and more for calls
// that overlap. Flows link the calls that matched. `pages` holds the journal of
// each rank. Whatever they contain, the result is valid JSON.
std::string Timeline(std::string_view test, const TestRecord& record,
                     const std::vector<Journal::Page>& pages,
                     const Verdict& verdict);

}  // namespace lockstep::internal::inline report

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_TIMELINE_H_
