#include "lockstep/harness/internal/supervisor/case_runner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/explore.h"
#include "lockstep/harness/internal/supervisor/fault_sweep.h"
#include "lockstep/harness/internal/supervisor/multinode/cluster_rank_processes.h"
#include "lockstep/harness/internal/supervisor/phases.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/harness/internal/supervisor/report/rank_output.h"
#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/harness/internal/supervisor/report/timeline.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/harness/internal/supervisor/verdict/expected_failure.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/internal/stacks/symbolize.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline supervisor {
namespace {

using testing::TestPartResult;

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

std::filesystem::path OutputDir(const Flags& flags,
                                const Invocation& invocation) {
  const std::string dir = flags.output_dir.empty()
                              ? Variable("TEST_UNDECLARED_OUTPUTS_DIR")
                              : flags.output_dir;
  if (dir.empty())
    return flags.timeline ? invocation.directory / "lockstep-outputs" : "";
  return invocation.directory / dir;
}

void AddAt(const testing::TestInfo& test, TestPartResult::Type type,
           const ReportPart& part) {
  const bool own = part.file.empty();
  AddResult(type, own ? test.file() : part.file.c_str(),
            own ? test.line() : part.line, part.text);
}

// Records the number of checked calls, which shows if the checker is off or the
// code bypasses it.
void RecordCallCounts(const RunResult& result) {
  int64_t calls = 0;
  for (const TestRecord* record : result.Records())
    calls += record->checked_calls;
  if (linked_adapter == nullptr && calls == 0) return;
  testing::Test::RecordProperty("lockstep_checked_calls", calls);
}

void RecordProperties(const RunResult& result) {
  RecordCallCounts(result);
  if (result.schedules > 0)
    testing::Test::RecordProperty("lockstep_schedules", result.schedules);
  if (result.fault_runs > 0)
    testing::Test::RecordProperty("lockstep_fault_runs", result.fault_runs);
  for (const TestRecord* record : result.Records()) {
    for (const auto& [key, value] : MergeProperties(*record))
      testing::Test::RecordProperty(Printable(key), Printable(value));
  }
}

template <typename... Words>
void Say(const Words&... words) {
  std::puts(Printable(absl::StrCat(words...)).c_str());
}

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
                       const Invocation& invocation, RankLauncher& launcher,
                       GpuLeaser& gpus, Nodes* nodes)
    : plan_(plan),
      flags_(flags),
      invocation_(invocation),
      launcher_(launcher),
      gpus_(gpus),
      nodes_(nodes),
      output_dir_(OutputDir(flags, invocation)),
      bazel_target_(Variable("TEST_TARGET")) {}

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
  // A listener may have failed the previous case after we judged it.
  if (kept_for_ != &job ||
      plan_.Find(reused_cases_.back()->name)->test->result()->Failed()) {
    EndReusedRanks();
    reused_cases_.clear();
  }
  reused_cases_.push_back(&job);
  if (std::string reason = WhyToSkip(test_case, flags_); !reason.empty()) {
    return AddAt(*test_case.test, TestPartResult::kSkip,
                 {.text = std::move(reason)});
  }
  // Logs are appended to, for --gtest_repeat, so those of an earlier run of the
  // program are removed first.
  if (!output_dir_.empty() && cases_run_.insert(name).second) {
    std::error_code ignored;
    std::filesystem::remove(TimelinePath(output_dir_, name), ignored);
    for (int rank = 0; rank < std::ranges::max(SizesOf(job, plan_)); ++rank) {
      std::filesystem::remove(LogPath(output_dir_, name, rank), ignored);
    }
  }
  absl::StatusOr<RunResult> result =
      RunAsAsked(job, next != nullptr && MayShareRanks(job, *next));
  kept_for_ = next;
  if (!result.ok() || reused_.processes == nullptr) EndReusedRanks();
  if (result.ok()) {
    Report(name, *result);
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
      output_dir_, job.name,
      static_cast<int>(std::ranges::max(SizesOf(job, plan_))));
  const auto run = [&](const Variation& variation) {
    logs.Rewind();
    return RunAllPhases(job, variation, may_be_reused);
  };

  const PlannedFault* const swept = SweptFault(world.faults);
  if (swept != nullptr && flags_.fault_site)
    return ReplayFault(*swept, *flags_.fault_site, run);
  const int schedules = SchedulesFor(test_case, flags_);
  LOCKSTEP_ASSIGN_OR_RETURN(
      RunResult result,
      schedules > 0 ? Explore(schedules, flags_.seed,
                              /*also_spawn=*/!world.spawn && !flags_.start, run)
                    : run({flags_.schedule}));
  if (!flags_.schedule.empty() && !result.verdict.skip)
    result.notes = {ReplayText(result.Records())};
  if (swept != nullptr) return SweepFault(*swept, std::move(result), run);
  return result;
}

absl::StatusOr<RunResult> CaseRunner::RunAllPhases(const ScheduledCase& job,
                                                   const Variation& variation,
                                                   bool may_be_reused) {
  const Case& test_case = *plan_.Find(job.name);
  const WorldOptions& world = test_case.world->options;
  RunOptions options{
      .assignment = {.test = job.name,
                     .backend = test_case.shape.backend,
                     .nccl_mode = world.nccl_mode,
                     .group = world.group,
                     .threads = world.threads,
                     .seed = flags_.seed,
                     .same_seed = world.same_seed,
                     .injection_plan = {FaultsOfRun(world.faults,
                                                    variation.fault_site),
                                        variation.holds, flags_.seed,
                                        world.expected_deaths},
                     .may_be_reused = may_be_reused},
      .variables = gpus_.Variables(),
      .spawn =
          world.spawn || variation.spawn || flags_.start == RankStart::kSpawn,
      .timeout = flags_.timeout.value_or(world.timeout),
      .latest_deadline = LatestDeadline(Uptime(), invocation_.kill_time),
      .output_dir = output_dir_,
      .live_output = flags_.live_output,
      .debug_rank = flags_.debug_rank,
      .run_under = flags_.run_under};
  options.variables.insert(options.variables.end(), world.variables.begin(),
                           world.variables.end());

  // The directory of a set of ranks is removed with them, so phases need
  // another.
  std::filesystem::path dir;
  const absl::Cleanup remove_dir = [&] {
    if (!dir.empty()) RemoveTree(dir);
  };
  if (!world.later_sizes.empty()) {
    LOCKSTEP_ASSIGN_OR_RETURN(dir, launcher_.Prepare());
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
  if (reused_.processes == nullptr) {
    const int size = options.assignment.world_size;
    absl::StatusOr<std::unique_ptr<RankProcesses>> processes;
    if (nodes_ != nullptr) {
      processes =
          MakeClusterRankProcesses(launcher_, *nodes_, size, flags_.check);
    } else {
      processes = LocalRankProcesses::Make(launcher_, size, flags_.check);
    }
    if (!processes.ok()) return processes.status();
    reused_.processes = *std::move(processes);
    placement_text_ = reused_.processes->PlacementText();
  }
  return RunRanks(reused_, options);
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

std::optional<std::string> CaseRunner::WriteTimeline(
    const std::string& name, const RunResult& result) const {
  if (output_dir_.empty()) return std::nullopt;
  const std::filesystem::path path = TimelinePath(output_dir_, name);
  const absl::Status written = WriteOutputFile(
      path,
      Timeline(name, result.record, result.read_journal(), result.verdict));
  if (!written.ok())
    return absl::StrCat("no timeline: ", path.native(), ": ",
                        written.message());
  // A path inside Bazel's sandbox is useless after the test.
  if (flags_.output_dir.empty() &&
      !Variable("TEST_UNDECLARED_OUTPUTS_DIR").empty()) {
    return absl::StrCat("timeline: ", TimelinePath("", name).native(),
                        " in the test's outputs");
  }
  return "timeline: " + path.native();
}

std::string CaseRunner::Rerun(const testing::TestInfo& test,
                              const Variation& variation) const {
  Flags again = flags_;
  again.schedule = variation.holds;
  again.fault_site = variation.fault_site;
  if (variation.spawn) again.start = RankStart::kSpawn;
  std::vector<std::string> flags = FlagsToRerun(again);
  if (GTEST_FLAG_GET(also_run_disabled_tests)) {
    flags.emplace_back("--gtest_also_run_disabled_tests");
  }
  return RerunCommand({.program = invocation_.arguments.at(0),
                       .bazel_target = bazel_target_,
                       .cuda = KnownFacts().features.contains(Feature::kCuda),
                       .own_arguments = invocation_.own_arguments},
                      FullName(test), flags);
}

void CaseRunner::Report(const std::string& name,
                        const RunResult& result) const {
  const Case& test_case = *plan_.Find(name);
  const testing::TestInfo& test = *test_case.test;
  const TestRecord& record = result.record;
  const Verdict& verdict = result.verdict;
  RecordProperties(result);
  if (std::ranges::any_of(record.ranks, &RankRecord::set_up_used_case_state)) {
    Say("Note: the next case gets fresh ranks, as an environment or "
        "SetUpTestSuite() has used SharedDir() or Store(), which each case "
        "gets anew.");
  }
  if (verdict.skip) {
    return AddAt(test, TestPartResult::kSkip,
                 {.file = verdict.skip->file,
                  .line = verdict.skip->line,
                  .text = Printable(verdict.skip->message)});
  }

  ReportContext context{.notes = result.notes};
  bool fails = !verdict.causes.empty();
  if (fails) {
    context.stacks = Symbolize(StacksOf(verdict), kSymbolizeLimit);
    const std::vector<std::string> on_phases = NotesOnPhases(result);
    context.notes.insert(context.notes.begin(), on_phases.begin(),
                         on_phases.end());
  }
  if (const std::optional<ExpectedFailure>& expected = FailureOf(test_case);
      expected && !(record.stop && record.stop->interrupted) &&
      !result.out_of_time) {
    std::string words;
    for (const ReportPart& part : WriteReport(verdict, context)) {
      absl::StrAppend(&words, part.text, "\n");
    }
    context.unmet_expectation = UnmetExpectation(*expected, verdict, words);
    fails = !context.unmet_expectation.empty();
    if (!fails) {
      Say("Failed as expected, with ", KindName(verdict.causes[0].kind), ": ",
          verdict.causes[0].sentence);
    }
  }
  if (fails)
    std::ranges::move(NotesOnRanks(), std::back_inserter(context.notes));
  if (fails || flags_.timeline) {
    if (auto line = WriteTimeline(name, result))
      context.notes.push_back(*std::move(line));
  }
  if (!fails) {
    for (const std::string& note : context.notes) Say("  ", note);
    return;
  }
  context.outputs = result.outputs;
  context.rerun = Rerun(test, result.variation);
  for (const ReportPart& part : WriteReport(verdict, context)) {
    AddAt(test, TestPartResult::kNonFatalFailure, part);
  }
}

}  // namespace lockstep::internal::inline supervisor
