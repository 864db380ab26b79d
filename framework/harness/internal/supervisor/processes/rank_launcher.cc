#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/common/rank_environment.h"
#include "lockstep/harness/internal/gtest/live_mocks.h"
#include "lockstep/harness/internal/rank/rank_main.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/kernel_hints.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/process/terminal.h"

namespace lockstep::internal::inline processes {
namespace {

// What a child of the fork server needs to know to become a rank.
struct RankCommand {
  bool spawn = false;  // Whether to execute the program again.
  bool on_the_terminal = false;
  std::string variables;  // A VariableBlock().
  std::string run_under;
};

// With fewer forks than this, moving the heap into huge pages would not pay
// off.
constexpr int kForksToPack = 16;

// Prints a note if ranks that would usually be forked have to be spawned.
bool DecideWhetherToFork(const Plan& plan, const Flags& flags) {
  if (flags.start == RankStart::kSpawn) return false;
  if (!flags.start && ThreadCount() > 1) {
    std::puts(
        "Note: Lockstep spawns its ranks, which is slow, because threads were "
        "started before RUN_ALL_TESTS() and a fork would lack them. Start them "
        "in an Environment, or insist with --lockstep_start=fork.");
    return false;
  }
  const bool any_case_forks =
      std::ranges::any_of(plan.cases(), [](const auto& entry) {
        const Case& test_case = entry.second;
        return test_case.test->should_run() && test_case.world != nullptr &&
               !test_case.world->options.spawn;
      });
  if (!any_case_forks) return false;
  if (!CanVerifyLiveMocks()) {
    std::puts(
        "Note: Lockstep spawns its ranks, which is slow, because a forked rank "
        "could not check its mocks with this version of gMock. To fork ranks, "
        "use GoogleTest 1.12 to 1.18.");
    return false;
  }
  return true;
}

}  // namespace

RankLauncher::RankLauncher(const Plan& plan, const Flags& flags,
                           const Invocation& invocation,
                           bool beside_plain_tests)
    : plan_(plan),
      invocation_(invocation),
      parentage_(beside_plain_tests ? ForkServer::Parentage::kOrphan
                                    : ForkServer::Parentage::kChild),
      batch_(flags.batch),
      may_fork_(DecideWhetherToFork(plan, flags)) {
  RaiseOpenFileLimit();
  // If this fails, each test tries again and reports why.
  StartServer().IgnoreError();
}

absl::Status RankLauncher::StartServer() {
  LOCKSTEP_ASSIGN_OR_RETURN(PrivateDir dir, PrivateDir::MakeAndSweep());
  dir_.emplace(std::move(dir));
  const auto rank_main = [this](std::string_view argument, Channel channel) {
    const RankCommand command = FromBytes<RankCommand>(argument).value();
    if (batch_) PreferBatchScheduling();
    EnterRankEnvironment(command.variables);
    if (command.on_the_terminal) TakeTerminal();
    if (command.spawn) {
      ExecuteAsRank(invocation_, std::move(channel), command.run_under);
    } else {
      BecomeRank(std::move(channel), /*forked=*/true);
      RunRank(plan_);
    }
  };
  LOCKSTEP_ASSIGN_OR_RETURN(
      server_, ForkServer::Start(rank_main, dir_->path(), parentage_,
                                 ForkServer::Keeper::kOne));
  return absl::OkStatus();
}

absl::StatusOr<std::filesystem::path> RankLauncher::Prepare() {
  if (server_ != nullptr && !server_->TakeEnds().ok()) server_.reset();
  if (server_ == nullptr) {
    // By now tests have run in this process, so its copies would not be fresh.
    may_fork_ = false;
    LOCKSTEP_RETURN_IF_ERROR(StartServer());
  }
  return dir_->path() / absl::StrCat(++runs_);
}

absl::StatusOr<Child> RankLauncher::StartRank(const RankStartRequest& request) {
  const RankCommand command{
      .spawn = request.spawn || !may_fork_ || !request.run_under.empty() ||
               request.on_the_terminal,
      .on_the_terminal = request.on_the_terminal,
      .variables = RankVariables(request.assignment, request.master_port) +
                   request.variables,
      .run_under = request.run_under};
  if (!command.spawn && ++forks_ == kForksToPack) server_->PackHeap();
  return server_->StartChild(request.assignment.rank, ToBytes(command));
}

absl::Status RankLauncher::KillAll() {
  absl::Status status = server_->KillAll();
  if (!status.ok()) server_.reset();
  return status;
}

}  // namespace lockstep::internal::inline processes
