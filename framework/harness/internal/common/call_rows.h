// Shows what ranks did as a table, with one line for all that did the same.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_CALL_ROWS_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_CALL_ROWS_H_

#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline harness {

//   ranks 0,2-3  allreduce  float32[128] SUM  in Step  optimizer.cc:88
//   rank  1      barrier                      in Save  saving.cc:31
std::string FormatCallRows(const std::vector<Row>& rows,
                           const NamedStacks& stacks);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_CALL_ROWS_H_
