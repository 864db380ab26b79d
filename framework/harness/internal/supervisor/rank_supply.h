// Starts the ranks of the next case while the present one runs.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_RANK_SUPPLY_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_RANK_SUPPLY_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Two fork servers take turns. While one has the running case, the other has
// the waiting ranks. So every process below a server belongs to one case, and
// the end of that case can count and kill them all.
class RankSupply {
 public:
  // Larger worlds keep the cores busy by themselves, so they gain nothing from
  // starting early or from ranks that start beside them.
  static constexpr int kMaxPrestartedRanks = 8;

  // `launcher` must outlive this object. With `prestarts`, this starts the
  // second fork server, so no test may have run yet.
  RankSupply(RankLauncher& launcher, bool prestarts, bool check);

  // Returns the launcher for the running case.
  RankLauncher& launcher() { return *running_; }

  // Has ranks wait for a run with `options`, in place of any others. It is no
  // error if they cannot be started.
  void Expect(const std::optional<RunOptions>& options);

  // Returns the waiting ranks if they were started for `options`. Otherwise the
  // result has no processes. The running case must have none either.
  ReusedRanks Take(const RunOptions& options);

 private:
  const bool check_;
  const std::unique_ptr<RankLauncher> second_;
  RankLauncher* running_;
  RankLauncher* other_;
  ReusedRanks waiting_;
  std::filesystem::path waiting_dir_;
  std::string waiting_for_;  // The part of the options that ranks can see.
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_RANK_SUPPLY_H_
