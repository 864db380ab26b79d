// Runs one case on a set of ranks.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_RUN_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_RUN_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/supervisor/nccl/watch.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/internal/ipc/port.h"

namespace lockstep::internal::inline supervisor {

// The state that lasts as long as a set of ranks does, which is for several
// cases with ReuseRanks(). If `processes` is null, there are no ranks.
struct ReusedRanks {
  std::unique_ptr<RankProcesses> processes;
  std::map<int64_t, ReservedPort> ports;
  std::optional<NcclWatch> nccl;
  int cases_run = 0;
  int64_t checked_calls = 0;
};

struct RunOptions {
  Assignment assignment;  // The same for all ranks, and completed for each.
  std::vector<std::pair<std::string, std::string>> variables;
  bool spawn = false;
  absl::Duration timeout;
  // An Uptime() that no deadline may pass.
  absl::Duration latest_deadline = absl::InfiniteDuration();
  std::filesystem::path output_dir;  // Empty for no logs.
  bool live_output = false;
  std::optional<int> debug_rank;
  // A command to run `debug_rank` under. Without one, that rank awaits a
  // debugger.
  std::string run_under;
};

struct RunResult {
  TestRecord record;
  Verdict verdict;  // It is Judge(record), and never changes afterwards.
  std::vector<OutputExcerpt> outputs;
  JournalReader read_journal;
  bool out_of_time = false;  // Whether it ran into `latest_deadline`.

  // If the case was explored, this is how many schedules were tried.
  int schedules = 0;
  // Lines for the report on the injected delays that the run had.
  std::vector<std::string> notes;
};

// Runs and judges one case on `reused.processes`, whose ranks it starts unless
// they were kept from the case before. Resets `reused` unless they are kept
// again.
RunResult RunRanks(ReusedRanks& reused, const RunOptions& options);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_RUN_H_
