#include "lockstep/harness/supervisor.h"

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/check/mismatch.h"
#include "lockstep/harness/adapter.h"
#include "lockstep/harness/expected_failure.h"
#include "lockstep/harness/gtest_internals.h"
#include "lockstep/harness/policy.h"
#include "lockstep/harness/rank_environment.h"
#include "lockstep/harness/rank_main.h"
#include "lockstep/harness/rank_output.h"
#include "lockstep/harness/report.h"
#include "lockstep/harness/verdict.h"
#include "lockstep/process/proc_fs.h"
#include "lockstep/process/shm_ledger.h"
#include "lockstep/process/symbolize.h"
#include "lockstep/process/text.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal {
namespace {

using testing::TestPartResult;

constexpr absl::Duration kSourceLinesLimit = absl::Seconds(1);

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

absl::Duration BazelKillTime(const Flags& flags) {
  int seconds = 0;
  // `bazel run` sets the variable too, but lets a debugger take its time.
  if (flags.timeout == absl::InfiniteDuration() ||
      !absl::SimpleAtoi(Variable("TEST_TIMEOUT"), &seconds) || seconds <= 0) {
    return absl::InfiniteDuration();
  }
  return Uptime() - ProcessAge() + absl::Seconds(seconds);
}

std::filesystem::path OutputDir(const Flags& flags,
                                const Invocation& invocation) {
  const std::string dir = flags.output_dir.empty()
                              ? Variable("TEST_UNDECLARED_OUTPUTS_DIR")
                              : flags.output_dir;
  return dir.empty() ? "" : invocation.directory / dir;
}

void AddAt(const testing::TestInfo& test, TestPartResult::Type type,
           const ReportPart& part) {
  const bool own = part.file.empty();
  AddResult(type, own ? test.file() : part.file.c_str(),
            own ? test.line() : part.line, part.text);
}

// So that a checker that is off, or that the code goes around, shows.
void RecordCallCounts(const TestRecord& record) {
  if (linked_adapter == nullptr && record.checked_calls == 0) return;
  testing::Test::RecordProperty("lockstep_checked_calls", record.checked_calls);
  if (const int64_t unmatched = CountUnmatched(record.calls); unmatched > 0) {
    testing::Test::RecordProperty("lockstep_unmatched_calls", unmatched);
    std::puts(absl::StrCat(
                  "Note: ", unmatched,
                  " calls could not be compared, as not all members of their "
                  "group called Checked() with the same name and ranks.")
                  .c_str());
  }
}

void SayItFailedAsExpected(const Cause& cause) {
  std::puts(Printable(absl::StrCat("Failed as expected, with ",
                                   KindName(cause.kind), ": ", cause.sentence))
                .c_str());
}

}  // namespace

void ReportError(const testing::TestInfo& test, std::string_view message) {
  const Verdict verdict{.causes = {{.sentence = std::string(message)}}};
  AddAt(test, TestPartResult::kNonFatalFailure, WriteReport(verdict, {})[0]);
}

Supervisor::Supervisor(const Plan& plan, const Flags& flags,
                       const Invocation& invocation, bool beside_plain_tests)
    : plan_(plan),
      flags_(flags),
      invocation_(invocation),
      kinship_(beside_plain_tests ? ForkServer::Kinship::kOrphan
                                  : ForkServer::Kinship::kChild),
      kill_time_(BazelKillTime(flags)),
      output_dir_(OutputDir(flags, invocation)),
      bazel_target_(Variable("TEST_TARGET")) {
  RaiseOpenFileLimit();
  if (!flags.start && ThreadCount() > 1) {
    may_fork_ = false;
    std::puts(
        "Note: Lockstep spawns its ranks, which is slow, because threads were "
        "started before RUN_ALL_TESTS() and a fork would lack them. Start them "
        "in an Environment, or insist with --lockstep_start=fork.");
  }
  // If this fails, each test tries again and reports why.
  StartServer().IgnoreError();
}

absl::Status Supervisor::StartServer() {
  absl::StatusOr<PrivateDir> dir = PrivateDir::Make();
  if (!dir.ok()) return dir.status();
  dir_.emplace(*std::move(dir));
  const auto rank_main = [this](const std::vector<std::string>& arguments,
                                Channel channel) {
    EnterRankEnvironment(arguments.at(1));
    if (arguments[0] == kBySpawn) {
      ExecuteAsRank(invocation_, std::move(channel));
    } else {
      BecomeRank(std::move(channel), /*forked=*/true);
      RunRank(plan_);
    }
  };
  absl::StatusOr<std::unique_ptr<ForkServer>> server =
      ForkServer::Start(rank_main, dir_->path(), kinship_);
  if (!server.ok()) return server.status();
  server_ = *std::move(server);
  return absl::OkStatus();
}

void Supervisor::Run(const std::string& name, int world_size) {
  const Case& test_case = *plan_.Find(name);
  const WorldOptions& world = test_case.world->options;
  if (world.failure && NeedsTheChecker(*world.failure) && !flags_.check) {
    return AddAt(*test_case.test, TestPartResult::kSkip,
                 {.text = "It is to fail by the checker, which is off."});
  }
  // Logs are added to, for --gtest_repeat. Those of an earlier run must go.
  if (!output_dir_.empty() && cases_run_.insert(name).second) {
    for (int rank = 0; rank < world_size; ++rank) {
      std::error_code ignored;
      std::filesystem::remove(LogPath(output_dir_, name, rank), ignored);
    }
  }
  const absl::StatusOr<RunResult> result =
      RunInNewDir({.assignment = {.test = name,
                                  .world_size = world_size,
                                  .backend = test_case.shape.backend,
                                  .group = world.group,
                                  .threads = world.threads,
                                  .seed = flags_.seed},
                   .variables = world.variables,
                   .spawn = world.spawn || flags_.start == StartMethod::kSpawn,
                   .timeout = flags_.timeout.value_or(world.timeout),
                   .latest_deadline = LatestDeadline(Uptime(), kill_time_),
                   .output_dir = output_dir_,
                   .live_output = flags_.live_output,
                   .check = flags_.check});
  if (result.ok()) {
    Report(*test_case.test, *result, world.failure);
  } else {
    ReportError(*test_case.test, result.status().message());
  }
}

absl::StatusOr<RunResult> Supervisor::RunInNewDir(RunOptions options) {
  if (options.latest_deadline <= Uptime()) {
    return absl::DeadlineExceededError(
        "the test was not started, as Bazel's timeout is used up. Raise the "
        "target's size or timeout, or give it a shard_count");
  }
  if (server_ != nullptr && !server_->TakeEnds().ok()) server_.reset();
  if (server_ == nullptr) {
    // By now tests have run in this process, so its copies would not be fresh.
    may_fork_ = false;
    if (absl::Status status = StartServer(); !status.ok()) return status;
  }
  options.spawn = options.spawn || !may_fork_;

  const std::filesystem::path dir = dir_->path() / absl::StrCat(++runs_);
  options.assignment.dir = dir;
  const absl::Cleanup remove = [&] {
    ClearShmLedger(dir_->path());
    RemoveTree(dir);
  };
  std::error_code error;
  std::filesystem::create_directories(SharedDirIn(dir), error);
  if (error) {
    return absl::UnavailableError(
        absl::StrCat("cannot make ", dir.native(), ": ", error.message()));
  }
  RunResult result = RunRanks(*server_, options);
  if (!result.server_usable) server_.reset();
  return result;
}

void Supervisor::Report(const testing::TestInfo& test, const RunResult& result,
                        const std::optional<ExpectedFailure>& expected) const {
  RecordCallCounts(result.record);
  for (const auto& [key, value] : MergeProperties(result.record)) {
    testing::Test::RecordProperty(Printable(key), Printable(value));
  }
  Verdict verdict = Judge(result.record);
  if (verdict.skip) {
    return AddAt(test, TestPartResult::kSkip,
                 {.file = verdict.skip->file,
                  .line = verdict.skip->line,
                  .text = Printable(verdict.skip->message)});
  }
  if (verdict.causes.empty() && !expected) return;

  NamedStacks stacks = Symbolize(StacksOf(verdict), kSourceLinesLimit);
  if (expected) {
    std::string words;
    for (const ReportPart& part : WriteReport(verdict, {.stacks = stacks})) {
      absl::StrAppend(&words, part.text, "\n");
    }
    std::string shortfall = Shortfall(*expected, verdict, words);
    if (shortfall.empty()) return SayItFailedAsExpected(verdict.causes[0]);
    verdict.causes.push_back({.sentence = std::move(shortfall)});
  }

  std::vector<std::string> flags = FlagsToRerun(flags_);
  if (GTEST_FLAG_GET(also_run_disabled_tests)) {
    flags.emplace_back("--gtest_also_run_disabled_tests");
  }
  const ReportContext context{
      .stacks = std::move(stacks),
      .outputs = result.outputs,
      .rerun =
          RerunCommand({.program = invocation_.arguments.at(0),
                        .bazel_target = bazel_target_,
                        .cuda = KnownFacts().features.contains(Feature::kCuda),
                        .own_arguments = invocation_.own_arguments},
                       FullName(test), flags)};
  for (const ReportPart& part : WriteReport(verdict, context)) {
    AddAt(test, TestPartResult::kNonFatalFailure, part);
  }
}

}  // namespace lockstep::internal
