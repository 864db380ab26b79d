#include "lockstep/harness/internal/supervisor/multinode/replay_checker.h"

#include <stdexcept>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline multinode {

ReplayChecker::ReplayChecker(int world_size, Fd file, SharedCallTable table)
    : world_size_(world_size),
      file_(std::move(file)),
      table_(std::move(table)) {}

absl::StatusOr<std::unique_ptr<ReplayChecker>> ReplayChecker::Make(
    int world_size) {
  LOCKSTEP_ASSIGN_OR_RETURN(Fd file, SharedCallTable::Create());
  LOCKSTEP_ASSIGN_OR_RETURN(SharedCallTable table, SharedCallTable::Map(file));
  return absl::WrapUnique(
      new ReplayChecker(world_size, std::move(file), std::move(table)));
}

absl::StatusOr<std::vector<Finding>> ReplayChecker::Replay(
    int rank, RecorderEvent event) {
  if (!recorders_.contains(rank)) {
    LOCKSTEP_ASSIGN_OR_RETURN(SharedCallTable table,
                              SharedCallTable::Map(file_));
    recorders_.try_emplace(rank, std::move(table), rank, world_size_,
                           [this](const Finding& finding) {
                             // A secondary finding only refuses a call, and it
                             // is too late for that here.
                             if (!finding.is_secondary)
                               findings_.push_back(finding);
                           });
  }
  try {
    recorders_.at(rank).Apply(std::move(event));
  } catch (const RefusedCall& /*reported*/) {
    return std::exchange(findings_, {});
  } catch (const std::out_of_range&) {
    return absl::DataLossError(
        absl::StrCat("rank ", rank, " sent a damaged record of a call"));
  }
  return std::exchange(findings_, {});
}

}  // namespace lockstep::internal::inline multinode
