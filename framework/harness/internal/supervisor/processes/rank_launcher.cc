#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"

#include <algorithm>
#include <cstdio>
#include <ranges>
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

bool IsForked(const Case& test_case) {
  return test_case.test->should_run() && test_case.world != nullptr &&
         !test_case.world->options.spawn;
}

// Returns whether so many ranks will be forked that huge pages pay off.
bool WillForkOften(const Plan& plan, const Flags& flags) {
  constexpr int64_t kForksToPack = 32;
  const int64_t repeats = GTEST_FLAG_GET(repeat);
  int64_t forks = 0;
  for (const auto& [name, test_case] : plan.cases()) {
    if (!IsForked(test_case)) continue;
    const WorldOptions& world = test_case.world->options;
    forks += int64_t{test_case.shape.size} *
             (1 + flags.explore.value_or(world.schedules));
  }
  return repeats < 0 || std::min(forks, kForksToPack) * repeats >= kForksToPack;
}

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
  if (std::ranges::none_of(std::views::values(plan.cases()), IsForked))
    return false;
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
  // The kernel gives up on a page that another process is using, so this comes
  // before the first fork.
  if (may_fork_ && WillForkOften(plan, flags)) {
    PackHeapForForks();
    PackLibTorchCode();
  }
  // If this fails, each test tries again and reports why.
  StartServer().IgnoreError();
}

RankLauncher::RankLauncher(RankLauncher* elder)
    : plan_(elder->plan_),
      invocation_(elder->invocation_),
      parentage_(elder->parentage_),
      batch_(elder->batch_),
      may_fork_(true),
      elder_(elder) {}

std::unique_ptr<RankLauncher> RankLauncher::MakeSibling() {
  if (!may_fork_) return nullptr;
  std::unique_ptr<RankLauncher> sibling(new RankLauncher(this));
  return sibling->StartServer().ok() ? std::move(sibling) : nullptr;
}

absl::Status RankLauncher::StartServer() {
  LOCKSTEP_ASSIGN_OR_RETURN(PrivateDir dir, PrivateDir::MakeAndSweep());
  dir_.emplace(std::move(dir));
  const auto rank_main = [this](std::string_view argument, Channel channel) {
    const RankCommand command = FromBytes<RankCommand>(argument).value();
    if (elder_ != nullptr && elder_->server_ != nullptr)
      elder_->server_->CloseInFork();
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
  return server_->StartChild(request.assignment.rank, ToBytes(command));
}

absl::Status RankLauncher::KillAll() {
  absl::Status status = server_->KillAll();
  if (!status.ok()) server_.reset();
  return status;
}

}  // namespace lockstep::internal::inline processes
