// Compares the calls of ranks on several nodes, after they were made.
//
// Such ranks share no memory, so each sends its RecorderEvents to node 0. There
// they are replayed into a call table of the supervisor's own, by the same code
// that ranks on one machine run themselves.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_REPLAY_CHECKER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_REPLAY_CHECKER_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/check/internal/common/relaying_recorder.h"

namespace lockstep::internal::inline multinode {

class ReplayChecker {
 public:
  static absl::StatusOr<std::unique_ptr<ReplayChecker>> Make(int world_size);

  // Repeats one event of the rank's recorder, and returns what that reveals.
  absl::StatusOr<std::vector<Finding>> Replay(int rank, RecorderEvent event);

  const SharedCallTable& table() const { return table_; }

 private:
  ReplayChecker(int world_size, Fd file, SharedCallTable table);

  const int world_size_;
  const Fd file_;
  const SharedCallTable table_;
  std::map<int, RecorderReplay> recorders_;
  std::vector<Finding> findings_;
};

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_REPLAY_CHECKER_H_
