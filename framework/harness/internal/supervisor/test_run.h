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

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/supervisor/nccl/watch.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/internal/ipc/port.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline supervisor {

// The state that lasts as long as a set of ranks does, which is for several
// cases with ReuseRanks(). If `processes` is null, there are no ranks.
struct ReusedRanks {
  std::unique_ptr<RankProcesses> processes;
  std::map<int64_t, ReservedPort> ports;
  std::optional<NcclWatch> nccl;
  bool prestarted = false;  // Whether Prestart() has started them.
  int cases_run = 0;
  int64_t group_numbers = 0;  // How many the ranks have been given.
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

// How one run of a case differs from its plain run.
struct Variation {
  Schedule holds;
  std::optional<FaultSite> fault_site;
  bool spawn = false;
};

struct RunResult {
  // Returns the record of each phase that has run.
  std::vector<const TestRecord*> Records() const;

  bool Passed() const { return verdict.causes.empty() && !verdict.skip; }

  // Returns why the run failed through no fault of the test, or an empty
  // string.
  std::string HarnessErrorText() const;

  TestRecord record;
  // This is Judge(record). Its `unmet_plans` also list the faults that were
  // planned for a later phase or run, which did not come.
  Verdict verdict;
  std::vector<OutputExcerpt> outputs;
  JournalReader read_journal;
  // This is set if the peers of a failed rank took long enough to stop.
  std::unique_ptr<EarlySymbolizer> symbolizer;
  bool out_of_time = false;  // Whether it ran into `latest_deadline`.

  // The records of the phases before this one, which have all passed.
  std::vector<TestRecord> earlier_phases;
  Variation variation;

  // If the case has run several times, these say under how many schedules, and
  // at how many calls its fault has fired.
  int schedules = 0;
  int64_t fault_runs = 0;
  // Lines for the report on the variation that the run had.
  std::vector<std::string> notes;
};

// Runs all phases of a case once.
using RunVariation =
    absl::FunctionRef<absl::StatusOr<RunResult>(const Variation&)>;

// Starts the ranks of `reused.processes` ahead of RunRanks(), which must get
// the same options. They connect to each other, and then wait at the start
// barrier, before which they run none of the user's code.
absl::Status Prestart(ReusedRanks& reused, const RunOptions& options);

// Runs and judges one case on `reused.processes`, whose ranks it starts unless
// they were prestarted or kept from the case before. Resets `reused` unless
// they are kept again.
RunResult RunRanks(ReusedRanks& reused, const RunOptions& options);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_RUN_H_
