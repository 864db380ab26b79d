#include "lockstep/harness/internal/rank/rank_link.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/check/scopes.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/gtest/live_mocks.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/monitor/crash_handler.h"
#include "lockstep/internal/stacks/sanitizer_hooks.h"

namespace lockstep::internal::inline rank {
namespace {

constexpr std::string_view kLostSupervisorText =
    "lockstep: this rank cannot reach its supervisor. Did the test close a "
    "file descriptor that was not its own?\n";

struct RankLink final : CrashHooks {
  RankLink(Channel channel, Assignment received)
      : parent(std::move(channel), kLostSupervisorText, kGaveUpStatus),
        assignment(std::move(received)) {}

  bool Finished() const override { return finished; }
  void BeforeCrashReport() override { ReportSanitizerFindings(); }
  void ExitForked(absl::FunctionRef<void()> exit) override {
    ReportSanitizerFindings();
    VerifyLiveMocks();
    exit();
  }

  const ParentLink parent;
  Assignment assignment;
  const pid_t pid = getpid();
  std::mutex reply_mutex;      // Held by the one thread that awaits a reply.
  int64_t world_barriers = 0;  // Guarded by `reply_mutex`.
  // Whether the rank has reported its verdict, and has been given no more work.
  std::atomic<bool> finished = false;
  std::atomic<bool> reported_draws = false;
  std::atomic<bool> case_state_used = false;
};

// It is never destroyed, as other threads may use it until the process is gone.
RankLink* the_link = nullptr;

template <typename T>
T OrGiveUp(absl::StatusOr<T> value) {
  if (value.ok()) return *std::move(value);
  WriteAll(STDERR_FILENO, absl::StrCat("lockstep: this rank cannot go on: ",
                                       value.status().message(), "\n"))
      .IgnoreError();
  _exit(kGaveUpStatus);
}

// Gives up if the supervisor has replied with anything but a `Reply`.
template <typename Reply>
const Reply& ExpectReply(const to_rank::Message& message) {
  const auto* const reply = std::get_if<Reply>(&message);
  if (reply == nullptr) the_link->parent.ExitAsLost();
  return *reply;
}

// Sends a request with a channel of its own, and waits for the reply there.
absl::StatusOr<to_rank::Message> AskSupervisor(
    const to_supervisor::Message& request) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto ends, Channel::MakePair());
  SendToSupervisor(request, {ends.second.fd()});
  ends.second.Close();
  const auto reply = ends.first.Receive<to_rank::Message>();
  if (reply.ok() && *reply) return (*reply)->message;
  return absl::UnavailableError(
      "the supervisor did not reply; it may have no file descriptor free");
}

void BeforeWait() {
  ReportUnseededDraws();
  if (linked_adapter != nullptr) linked_adapter->BeforeWait();
}

struct BarrierReply {
  int64_t first_number = 0;
  std::vector<Fd> fds;
};

BarrierReply WaitAtBarrier(std::string_view call, const std::vector<int>& ranks,
                           absl::Span<const int> fds, int numbers = 0) {
  AssignmentFor(call);
  if (!IsTheRankItself() || the_link->finished) {
    throw std::logic_error(
        absl::StrCat("lockstep::", call, " was called ",
                     the_link->finished ? "after the test"
                                        : "in a process that a rank forked"));
  }
  BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  const JournalSpan span(JournalEntry::kBarrier, call,
                         ranks.empty() ? ++the_link->world_barriers : 0);
  SendToSupervisor(
      to_supervisor::EnterBarrier{
          .call = std::string(call),
          .ranks = ranks,
          .thread = Has(AllowedNow(), Kind::kDeadlock) ? 0 : gettid(),
          .numbers = numbers},
      fds);
  auto reply = the_link->parent.Receive<to_rank::Message>();
  const auto& passed = ExpectReply<to_rank::BarrierPassed>(reply.message);
  if (!passed.mistake.empty()) throw std::logic_error(passed.mistake);
  return {passed.first_number, std::move(reply.fds)};
}

// Sends the rank's verdict, and returns the supervisor's reply.
to_rank::Message SendVerdict(const to_supervisor::Message& verdict) {
  BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  the_link->finished = true;
  SendToSupervisor(ActiveInjector()->event_counts());
  SendToSupervisor(verdict);
  return the_link->parent.Receive<to_rank::Message>().message;
}

void ReportFinding(const Finding& finding) {
  ReportUnseededDraws();
  SendToSupervisor(finding);
}

// Returns whether the plan can make a call fail. Corrupting data alone cannot.
bool MayFailCalls(const InjectionPlan& injection_plan) {
  return !injection_plan.expected_deaths.empty() ||
         std::ranges::any_of(injection_plan.faults,
                             [](const PlannedFault& fault) {
                               return fault.action != PlannedFault::kCorrupt &&
                                      !fault.moment.each;
                             });
}

// Blocks while the supervisor carries out a fault or an injected delay.
void AwaitInjection(const InjectionRequest& request) {
  std::unique_lock<std::mutex> table_lock;
  if (!request.is_hold) {
    const PlannedFault& fault =
        the_link->assignment.injection_plan.faults[request.index];
    if (fault.Kills() || fault.action == PlannedFault::kFreeze) {
      ReportSanitizerFindings();
      SendToSupervisor(ActiveInjector()->event_counts());
      table_lock = SharedCallTable::LockOutOwnThreads();
    }
  }
  // A rank that went on without its fault could pass, so an error is fatal.
  OrGiveUp(AskSupervisor(request));
}

}  // namespace

void OpenRankLink(Channel channel, bool forked) {
  SharedFiles files;
  Assignment received = OrGiveUp(ReceiveAssignment(channel, files));
  the_link = new RankLink(std::move(channel), std::move(received));
  SendToSupervisor(ChildStarted{the_link->pid});
  InstallCrashHandler(the_link->parent, *the_link, forked);

  const Assignment& assignment = the_link->assignment;
  // The Yama security module would otherwise keep the supervisor from seeing
  // what our threads wait for.
  prctl(PR_SET_PTRACER, assignment.supervisor_pid);
  KeepJournal(
      new Journal(OrGiveUp(Journal::Map(files.journal, assignment.world_size))),
      assignment.rank);
  Activate(
      new Injector(assignment.injection_plan, assignment.rank, AwaitInjection));
  if (!files.table.valid()) return;
  SharedCallTable table = OrGiveUp(SharedCallTable::Map(files.table));
  Recorder* recorder = nullptr;
  if (assignment.placement.nodes > 0) {
    recorder = new RelayingRecorder(
        std::move(table), assignment.rank, assignment.world_size, ReportFinding,
        [](const RecorderEvent& event) { SendToSupervisor(event); });
  } else {
    recorder = new ComparingRecorder(std::move(table), assignment.rank,
                                     assignment.world_size, ReportFinding);
  }
  if (assignment.history.restarts > 0)
    recorder->TakeOver(assignment.history.restarts);
  recorder->AnnounceTo([](const NcclEvent& event) { SendToSupervisor(event); });
  recorder->BeforeEachCall(ReportUnseededDraws);
  if (MayFailCalls(assignment.injection_plan)) recorder->NotePlannedFaults();
  Activate(recorder);
}

bool RankLinkIsOpen() { return the_link != nullptr; }

bool IsTheRankItself() {
  return the_link != nullptr && the_link->pid == getpid();
}

const Assignment& AssignmentFor(std::string_view caller) {
  if (the_link == nullptr) {
    throw std::logic_error(absl::StrCat(
        "lockstep::", caller,
        " was called outside a rank. Use it in a DIST_TEST or under a "
        "DIST_SUITE; set-up that plain tests share can ask "
        "lockstep::InRank()"));
  }
  return the_link->assignment;
}

void SendToSupervisor(const to_supervisor::Message& message,
                      absl::Span<const int> fds) {
  the_link->parent.Send<to_supervisor::Message>(message, fds);
}

void ReportException(const ExceptionText& exception) {
  ReportUnseededDraws();
  the_link->parent.SendException(exception);
}

void ReportSanitizerFindings() {
  SummaryBuffer buffer;
  const std::string_view summary = TakeSanitizerReport(buffer);
  // A death test may well be meant to die of a sanitizer's report.
  if (!summary.empty() && !InDeathTest())
    the_link->parent.SendSanitizerReport(summary);
}

void ReportUnseededDraws() {
  // Rank 0 starts from Seed() itself, so a test that seeds with Seed() would
  // look unseeded there.
  const Assignment& own = the_link->assignment;
  if (GeneratorSeed(own) != own.seed && !the_link->reported_draws &&
      linked_adapter != nullptr && linked_adapter->DrewUnseeded()) {
    the_link->reported_draws = true;
    SendToSupervisor(to_supervisor::DrewUnseeded());
  }
}

bool RanksMayBeLost() {
  const InjectionPlan& plan = the_link->assignment.injection_plan;
  return !plan.expected_deaths.empty() ||
         std::ranges::any_of(plan.faults, &PlannedFault::IsFinal);
}

absl::StatusOr<int> RequestPort(int index) {
  LOCKSTEP_ASSIGN_OR_RETURN(const to_rank::Message message,
                            AskSupervisor(to_supervisor::PortRequest{index}));
  const auto& reply = ExpectReply<to_rank::PortReply>(message);
  if (reply.port == 0) return absl::UnavailableError(reply.error);
  return reply.port;
}

void AwaitFutures() {
  BeforeWait();
  OrGiveUp(AskSupervisor(to_supervisor::AwaitFutures()));
}

int64_t Barrier(std::string_view call, int numbers) {
  return WaitAtBarrier(call, {}, {}, numbers).first_number;
}

void PassStartBarrier() {
  const Assignment& own = the_link->assignment;
  // A rank that is killed while it waits here never comes to the barrier, so
  // its peers do not begin the case without it.
  if (own.prestarted) OrGiveUp(AskSupervisor(to_supervisor::AwaitCase()));
  WaitAtBarrier(kStartBarrier,
                std::vector(own.history.restarts > 0 ? 1 : 0, own.rank), {});
}

std::vector<std::string> Exchange(std::string_view call,
                                  const std::vector<int>& ranks,
                                  std::string_view bytes, bool receive) {
  const std::vector<Fd> bundle =
      WaitAtBarrier(call, ranks, {OrThrow(MakePayload(bytes)).get()}).fds;
  if (!receive) return {};
  if (bundle.empty()) {
    throw std::runtime_error(
        absl::StrCat("lockstep::", call, " found no file descriptor free"));
  }
  return OrThrow(Unbundle(bundle[0]));
}

void NoteUseOfCaseState() { the_link->case_state_used = true; }

bool CaseStateWasUsed() { return the_link->case_state_used; }

bool FinishCase(const to_supervisor::CaseFinished& report) {
  const to_rank::Message reply = SendVerdict(report);
  the_link->finished = false;
  if (std::holds_alternative<to_rank::TearDown>(reply)) return false;
  const auto& next = ExpectReply<to_rank::NextCase>(reply);
  the_link->reported_draws = false;
  the_link->assignment.test = next.test;
  the_link->assignment.may_be_reused = next.may_be_reused;
  SendToSupervisor(ChildStarted{the_link->pid});
  return true;
}

bool FinishRank(const to_supervisor::Finished& report) {
  return ExpectReply<to_rank::MayExit>(SendVerdict(report)).orderly;
}

}  // namespace lockstep::internal::inline rank
