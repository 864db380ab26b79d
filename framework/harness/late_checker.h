// Compares the calls of ranks on several nodes after the fact, on a board of
// the supervisor's own.

#ifndef LOCKSTEP_HARNESS_LATE_CHECKER_H_
#define LOCKSTEP_HARNESS_LATE_CHECKER_H_

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/check/recorder.h"

namespace lockstep::internal {

class LateChecker {
 public:
  static absl::StatusOr<std::unique_ptr<LateChecker>> Make(int world_size);

  // Returns what is wrong with the Act in `bytes`.
  absl::StatusOr<std::vector<Problem>> Take(int rank, std::string_view bytes);

  const Board& board() const { return board_; }

 private:
  LateChecker(int world_size, Fd file, Board board);

  const int world_size_;
  const Fd file_;
  const Board board_;
  std::map<int, Recorder> recorders_;
  std::vector<Problem> problems_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_LATE_CHECKER_H_
