// The --lockstep_* flags, and the LOCKSTEP_* environment variables that set the
// same options. To add one, add a field to Flags and a row to kFlags in
// flags.cc.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_FLAGS_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/faults/internal/schedule.h"
#include "lockstep/harness/internal/common/selection.h"
#include "lockstep/harness/world.h"

namespace lockstep::internal::inline harness {

enum class RankStart { kFork, kSpawn };

struct Flags {
  uint64_t seed = 1234;
  bool seed_was_given = false;
  // What --lockstep_seed has asked to replay. At most one of these is set.
  Schedule schedule;
  std::optional<FaultSite> fault_site;
  std::optional<int> explore;
  std::optional<RankStart> start;
  std::optional<Backend> backend;
  bool standalone = false;
  bool check = true;
  bool batch = true;
  bool prestart = true;
  std::optional<absl::Duration> timeout;
  bool live_output = false;
  std::string output_dir;
  bool timeline = false;
  std::optional<int> debug_rank;  // This is always set if `run_under` is.
  std::string run_under;

  Selection require;
  Selection select;
  bool list = false;
  bool reuse = true;
  // The lock file for GPU leases. "" means the default file, and nullopt turns
  // leases off.
  std::optional<std::string> gpu_lock = "";

  bool cluster = false;
  std::string cluster_dir;
  absl::Duration cluster_wait = absl::Minutes(5);
  absl::Duration cluster_silence = absl::Seconds(15);
};

// Reads the environment variables, and then the flags, which take precedence.
// Lockstep's flags are removed from `arguments`, except those after a "--".
// Refuses a flag or a variable whose name is a near miss of one of Lockstep's,
// as a typo would otherwise turn off a check without a word.
absl::StatusOr<Flags> ParseFlags(std::vector<char*>& arguments,
                                 const EnvironmentVariables& variables);

// Returns the flags that make a test run the same way again.
std::vector<std::string> FlagsToRerun(const Flags& flags);

std::string FlagHelp();

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_FLAGS_H_
