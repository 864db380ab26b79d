// Shows what ranks did as a table, with one line for all that did the same.

#ifndef LOCKSTEP_HARNESS_CALL_TABLE_H_
#define LOCKSTEP_HARNESS_CALL_TABLE_H_

#include <string>
#include <vector>

#include "lockstep/check/problem.h"
#include "lockstep/process/symbolize.h"

namespace lockstep::internal {

//   ranks 0,2-3  allreduce  float32[128] SUM  in Step  optimizer.cc:88
//   rank  1      barrier                      in Save  saving.cc:31
std::string CallTable(const std::vector<Row>& rows, const NamedStacks& stacks);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_CALL_TABLE_H_
