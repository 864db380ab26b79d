#include "lockstep/harness/internal/supervisor/case_runner.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/explore.h"
#include "lockstep/harness/internal/supervisor/fault_sweep.h"
#include "lockstep/harness/internal/supervisor/multinode/cluster_rank_processes.h"
#include "lockstep/harness/internal/supervisor/phases.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/harness/internal/supervisor/report/rank_output.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/harness/internal/supervisor/verdict/expected_failure.h"
#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline supervisor {
namespace {

const std::optional<ExpectedFailure>& FailureOf(const Case& test_case) {
  return FailureOn(test_case.shape.backend, test_case.world->options);
}

std::vector<int64_t> SizesOf(const ScheduledCase& job, const Plan& plan) {
  return PhaseSizes(job.world_size, plan.Find(job.name)->world->options);
}

int SchedulesFor(const Case& test_case, const Flags& flags) {
  const WorldOptions& world = test_case.world->options;
  // A test that must fail without injected delays is not explored.
  if (!flags.schedule.empty() || flags.fault_site || flags.debug_rank ||
      (FailureOf(test_case) && world.schedules == 0))
    return 0;
  return flags.explore.value_or(world.schedules);
}

// Returns a reason to skip the test if the flags turn off what it is about, and
// otherwise an empty string.
std::string WhyToSkip(const Case& test_case, const Flags& flags) {
  const WorldOptions& world = test_case.world->options;
  const std::optional<ExpectedFailure>& failure = FailureOf(test_case);
  if (!flags.check && failure && NeedsTheChecker(*failure)) {
    return "It is to fail by the checker, which is off.";
  }
  if (!flags.check &&
      std::ranges::any_of(world.faults, [](const PlannedFault& fault) {
        return fault.ActsOnACall() || fault.moment.place != MomentKind::kPoint;
      })) {
    return "Its faults reach calls through the checker, which is off.";
  }
  if (failure && world.schedules > 0 && flags.explore == 0 &&
      flags.schedule.empty()) {
    return "It is to fail under some schedule, and exploration is off.";
  }
  return "";
}

}  // namespace

CaseRunner::CaseRunner(const Plan& plan, const Flags& flags,
                       const Invocation& invocation, RankSupply& supply,
                       GpuLeaser& gpus, Nodes* nodes)
    : plan_(plan),
      flags_(flags),
      invocation_(invocation),
      supply_(supply),
      gpus_(gpus),
      nodes_(nodes),
      reporter_(flags, invocation) {}

bool CaseRunner::MayShareRanks(const ScheduledCase& first,
                               const ScheduledCase& second) const {
  const auto is_fit = [&](const Case& test_case) {
    const WorldOptions& world = test_case.world->options;
    // An expected failure would hide failures in the teardown of earlier cases.
    return world.reuse && !FailureOf(test_case) && world.faults.empty() &&
           world.expected_deaths.empty() && world.later_sizes.empty() &&
           SchedulesFor(test_case, flags_) == 0 &&
           WhyToSkip(test_case, flags_).empty();
  };
  const auto kind = [&](const ScheduledCase& job) {
    const Case& test_case = *plan_.Find(job.name);
    const WorldOptions& world = test_case.world->options;
    return std::tie(job.world_size, job.gpus, test_case.suite,
                    test_case.shape.backend, world.nccl_mode, world.group,
                    world.threads, world.spawn, world.same_seed,
                    world.variables);
  };
  return flags_.reuse && flags_.schedule.empty() && !flags_.debug_rank &&
         is_fit(*plan_.Find(first.name)) && is_fit(*plan_.Find(second.name)) &&
         kind(first) == kind(second);
}

void CaseRunner::EndReusedRanks() {
  reused_ = {};
  kept_for_ = nullptr;
  gpus_.GiveBack();
}

void CaseRunner::Run(const ScheduledCase& job, const ScheduledCase* next) {
  const std::string& name = job.name;
  const Case& test_case = *plan_.Find(name);
  next_ = next;
  // A listener may have failed the previous case after we judged it.
  if (kept_for_ != &job ||
      plan_.Find(reused_cases_.back()->name)->test->result()->Failed()) {
    EndReusedRanks();
    reused_cases_.clear();
  }
  reused_cases_.push_back(&job);
  if (const std::string reason = WhyToSkip(test_case, flags_);
      !reason.empty()) {
    return AddResult(testing::TestPartResult::kSkip, test_case.test->file(),
                     test_case.test->line(), reason);
  }
  reporter_.ClearOutputs(
      name, static_cast<int>(std::ranges::max(SizesOf(job, plan_))));
  absl::StatusOr<RunResult> result =
      RunAsAsked(job, next != nullptr && MayShareRanks(job, *next));
  kept_for_ = next;
  if (!result.ok() || reused_.processes == nullptr) EndReusedRanks();
  if (result.ok()) {
    reporter_.Report(name, test_case, *result, NotesOnRanks());
  } else {
    ReportError(test_case.test, result.status().message());
  }
  if (test_case.test->result()->Failed()) EndReusedRanks();
}

absl::Status CaseRunner::CheckRunnable(const ScheduledCase& job) const {
  const WorldOptions& world = plan_.Find(job.name)->world->options;
  const int64_t size = std::ranges::min(SizesOf(job, plan_));
  if (flags_.debug_rank && *flags_.debug_rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--lockstep_debug names rank ", *flags_.debug_rank,
        ", and this test's ranks are 0 to ", size - 1,
        world.later_sizes.empty() ? "" : " in its smallest phase"));
  }
  if (nodes_ == nullptr) return absl::OkStatus();
  if (std::ranges::count(world.faults, PlannedFault::kRestart,
                         &PlannedFault::action) > 0) {
    return absl::UnimplementedError(
        "Fault::Restart() works on one machine, and not with "
        "--lockstep_cluster. To restart all ranks, use Fault::Kill() and "
        "Then()");
  }
  if (!world.later_sizes.empty() && !nodes_->shared_dir) {
    return absl::FailedPreconditionError(
        "on a cluster, Then() needs --lockstep_cluster_dir, as a rank may run "
        "on another node in the next phase");
  }
  return absl::OkStatus();
}

absl::StatusOr<RunResult> CaseRunner::RunAsAsked(const ScheduledCase& job,
                                                 bool may_be_reused) {
  LOCKSTEP_RETURN_IF_ERROR(CheckRunnable(job));
  const Case& test_case = *plan_.Find(job.name);
  const WorldOptions& world = test_case.world->options;
  if (reused_.processes == nullptr) {
    LOCKSTEP_RETURN_IF_ERROR(gpus_.LeaseAny(job.gpus));
  }
  const LogBookmark logs(
      reporter_.output_dir(), job.name,
      static_cast<int>(std::ranges::max(SizesOf(job, plan_))));
  const auto run = [&](const Variation& variation) {
    logs.Rewind();
    return RunAllPhases(job, variation, may_be_reused);
  };

  const PlannedFault* const swept = SweptFault(world.faults);
  if (flags_.fault_site) {
    if (swept != nullptr) return ReplayFault(*swept, *flags_.fault_site, run);
    return SeedDoesNotFit(
        "the seed replays a fault, and this test has none with "
        "BeforeEachCall() or AfterEachCall()");
  }
  const int schedules = SchedulesFor(test_case, flags_);
  LOCKSTEP_ASSIGN_OR_RETURN(
      RunResult result,
      !flags_.schedule.empty() ? ReplaySchedule(flags_.schedule, run)
      : schedules > 0
          ? Explore(schedules, flags_.seed,
                    /*also_spawn=*/!world.spawn && !flags_.start, run)
          : run({}));
  if (swept != nullptr) return SweepFault(*swept, std::move(result), run);
  return result;
}

RunOptions CaseRunner::OptionsFor(const ScheduledCase& job,
                                  const Variation& variation) const {
  const Case& test_case = *plan_.Find(job.name);
  const WorldOptions& world = test_case.world->options;
  RunOptions options{
      .assignment = {.test = job.name,
                     .world_size = job.world_size,
                     .backend = test_case.shape.backend,
                     .nccl_mode = world.nccl_mode,
                     .group = world.group,
                     .threads = world.threads,
                     .seed = flags_.seed,
                     .same_seed = world.same_seed,
                     .injection_plan = {FaultsOfRun(world.faults,
                                                    variation.fault_site),
                                        variation.holds, flags_.seed,
                                        world.expected_deaths}},
      .spawn =
          world.spawn || variation.spawn || flags_.start == RankStart::kSpawn,
      .timeout = flags_.timeout.value_or(world.timeout),
      .latest_deadline = LatestDeadline(Uptime(), invocation_.kill_time),
      .output_dir = reporter_.output_dir(),
      .live_output = flags_.live_output,
      .debug_rank = flags_.debug_rank,
      .run_under = flags_.run_under};
  if (job.gpus > 0) options.variables = gpus_.Variables();
  options.variables.insert(options.variables.end(), world.variables.begin(),
                           world.variables.end());
  return options;
}

std::optional<RunOptions> CaseRunner::OptionsToPrestart(
    const ScheduledCase* job) const {
  // GPUs are leased only when the case begins.
  if (job == nullptr || job->gpus > 0) return std::nullopt;
  const Case& test_case = *plan_.Find(job->name);
  const WorldOptions& world = test_case.world->options;
  if (world.reuse || !world.later_sizes.empty() || flags_.fault_site ||
      !WhyToSkip(test_case, flags_).empty()) {
    return std::nullopt;
  }
  return OptionsFor(*job, {flags_.schedule});
}

absl::StatusOr<RunResult> CaseRunner::RunAllPhases(const ScheduledCase& job,
                                                   const Variation& variation,
                                                   bool may_be_reused) {
  const WorldOptions& world = plan_.Find(job.name)->world->options;
  RunOptions options = OptionsFor(job, variation);
  options.assignment.may_be_reused = may_be_reused;

  // The directory of a set of ranks is removed with them, so phases need
  // another.
  std::filesystem::path dir;
  const absl::Cleanup remove_dir = [&] {
    if (!dir.empty()) RemoveTree(dir);
  };
  if (!world.later_sizes.empty()) {
    LOCKSTEP_ASSIGN_OR_RETURN(dir, supply_.launcher().Prepare());
    if (nodes_ != nullptr && nodes_->shared_dir)
      dir = nodes_->shared_dir->path() / absl::StrCat(++nodes_->rank_sets);
    LOCKSTEP_RETURN_IF_ERROR(RenewSharedDir(dir));
    options.assignment.history.dir = dir;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(
      RunResult result,
      RunPhases(std::move(options), SizesOf(job, plan_),
                [&](const RunOptions& phase) { return RunOnce(phase); }));
  result.variation = variation;
  return result;
}

absl::StatusOr<RunResult> CaseRunner::RunOnce(const RunOptions& options) {
  if (Interrupted()) return absl::CancelledError(InterruptionText());
  if (options.latest_deadline <= Uptime()) {
    return absl::DeadlineExceededError(
        "the test was not started, as Bazel's timeout is used up. Raise the "
        "target's size or timeout, or give it a shard_count");
  }
  if (reused_.processes == nullptr) reused_ = supply_.Take(options);
  const bool prestarted = reused_.prestarted;
  const int size = options.assignment.world_size;
  LOCKSTEP_RETURN_IF_ERROR(MakeProcesses(size));
  supply_.Expect(size <= RankSupply::kMaxPrestartedRanks
                     ? OptionsToPrestart(next_)
                     : std::nullopt);
  RunResult result = RunRanks(reused_, options);
  if (!prestarted || !WereDisturbedWhileWaiting(result.record)) return result;
  // They have run none of the test, so new ranks can take their place.
  std::puts(Printable("Note: this case's ranks are started again, as they "
                      "failed while the case before it ran: " +
                      result.verdict.causes.at(0).sentence)
                .c_str());
  return RunOnce(options);
}

absl::Status CaseRunner::MakeProcesses(int world_size) {
  if (reused_.processes != nullptr) return absl::OkStatus();
  RankLauncher& launcher = supply_.launcher();
  if (nodes_ != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(
        reused_.processes,
        MakeClusterRankProcesses(launcher, *nodes_, world_size, flags_.check));
  } else {
    LOCKSTEP_ASSIGN_OR_RETURN(
        reused_.processes,
        LocalRankProcesses::Make(launcher, world_size, flags_.check));
  }
  placement_text_ = reused_.processes->PlacementText();
  return absl::OkStatus();
}

std::vector<std::string> CaseRunner::NotesOnRanks() const {
  std::vector<std::string> notes;
  if (!flags_.run_under.empty()) {
    notes.push_back(absl::StrCat(
        "rank ", flags_.debug_rank.value_or(0),
        " ran under a command, whose exit status counts as the rank's: ",
        flags_.run_under));
  }
  if (!placement_text_.empty())
    notes.push_back("it ran with " + placement_text_ +
                    "; the command below uses one machine");
  if (const size_t earlier = reused_cases_.size() - 1; earlier > 0) {
    notes.push_back(absl::StrCat(
        "these ranks had run ", earlier, earlier == 1 ? " case" : " cases",
        " before, from ", reused_cases_[0]->name,
        " on, and calls are numbered from there. If it passes alone, one of "
        "those left something behind"));
  }
  return notes;
}

}  // namespace lockstep::internal::inline supervisor
