#include "lockstep/harness/internal/supervisor/rank_supply.h"

#include <sys/resource.h>

#include <system_error>
#include <tuple>
#include <utility>

#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline supervisor {
namespace {

std::string WhatRanksSee(const RunOptions& options) {
  return ToBytes(std::tuple(options.assignment, options.variables,
                            options.spawn, options.timeout));
}

// Under tight limits, waiting ranks could take what the running case needs.
bool HasAmpleLimits() {
  constexpr rlim_t kAmple = 1024;
  rlimit files;
  rlimit processes;
  return getrlimit(RLIMIT_NOFILE, &files) == 0 &&
         getrlimit(RLIMIT_NPROC, &processes) == 0 && files.rlim_cur >= kAmple &&
         processes.rlim_cur >= kAmple;
}

// A spawned rank runs the user's main(), which must not happen beside another
// case.
bool MayPrestart(const RunOptions& options) {
  return !options.spawn && !options.debug_rank && options.run_under.empty() &&
         options.assignment.world_size <= RankSupply::kMaxPrestartedRanks;
}

}  // namespace

RankSupply::RankSupply(RankLauncher& launcher, bool prestarts, bool check)
    : check_(check),
      second_(prestarts && HasAmpleLimits() ? launcher.MakeSibling() : nullptr),
      running_(&launcher),
      other_(second_.get()) {}

void RankSupply::Expect(const std::optional<RunOptions>& options) {
  const bool wanted = options && other_ != nullptr && MayPrestart(*options);
  std::string key = wanted ? WhatRanksSee(*options) : "";
  if (key == waiting_for_) return;
  waiting_ = {};
  waiting_for_ = std::move(key);
  if (!wanted) return;
  auto processes =
      LocalRankProcesses::Make(*other_, options->assignment.world_size, check_);
  // A server that has died is replaced by one that spawns.
  if (!processes.ok() || !other_->forks()) return;
  waiting_dir_ = (*processes)->dir();
  waiting_.processes = *std::move(processes);
  if (!Prestart(waiting_, *options).ok()) waiting_ = {};
}

ReusedRanks RankSupply::Take(const RunOptions& options) {
  if (waiting_.processes == nullptr || WhatRanksSee(options) != waiting_for_)
    return {};
  waiting_for_.clear();
  ReusedRanks ranks = std::exchange(waiting_, {});
  // The case before may have emptied the temporary directory.
  std::error_code missing;
  if (!std::filesystem::exists(SharedDirIn(waiting_dir_), missing)) return {};
  std::swap(running_, other_);
  return ranks;
}

}  // namespace lockstep::internal::inline supervisor
