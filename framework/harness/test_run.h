// Starts the ranks of one test, serves and watches them, and sees them gone.
// What to do when is decided in policy.h.

#ifndef LOCKSTEP_HARNESS_TEST_RUN_H_
#define LOCKSTEP_HARNESS_TEST_RUN_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/journal.h"
#include "lockstep/harness/protocol.h"
#include "lockstep/harness/record.h"
#include "lockstep/harness/report.h"
#include "lockstep/process/fork_server.h"

namespace lockstep::internal {

// The fork server's children get one of these words, the result of
// RankVariables(), and the command to run under, if any.
inline constexpr std::string_view kByFork = "fork";
inline constexpr std::string_view kBySpawn = "spawn";
inline constexpr std::string_view kOnTheTerminal = "terminal";  // And by spawn.

struct RunOptions {
  Assignment assignment;  // For rank 0. Its directory exists.
  std::vector<std::pair<std::string, std::string>> variables;
  bool spawn = false;
  absl::Duration timeout;
  // An Uptime() that no deadline may pass.
  absl::Duration latest_deadline = absl::InfiniteDuration();
  std::filesystem::path output_dir;  // Empty for no logs.
  bool live_output = false;
  bool check = true;
  std::optional<int> debug_rank;
  std::string run_under;  // For that rank, which otherwise awaits a debugger.
};

struct RunResult {
  TestRecord record;
  std::vector<OutputExcerpt> outputs;
  std::optional<Journal> journal;
  bool server_usable = true;
  bool out_of_time = false;  // Whether it ran into `latest_deadline`.
};

RunResult RunRanks(ForkServer& server, const RunOptions& options);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_TEST_RUN_H_
