#include "lockstep/harness/internal/rank/rank_link.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/check/scopes.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/stacks/sanitizer_hooks.h"

namespace lockstep::internal::inline rank {
namespace {

struct Link {
  Channel channel;
  Assignment assignment;
  pid_t pid = getpid();
  std::mutex reply_mutex;      // Held by the one thread that awaits a reply.
  int64_t world_barriers = 0;  // That mutex guards it.
  std::atomic<bool> finished = false;
  std::atomic<bool> told_of_draws = false;
  std::atomic<bool> case_state_used = false;
  bool set_up_holds_state = false;
};

// Never destroyed, as other threads may use it until the process is gone.
Link* the_link = nullptr;

[[noreturn]] void GiveUp(std::string_view why) {
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, why.data(), why.size());
  _exit(kGaveUpStatus);
}

[[noreturn]] void LoseLink() {
  GiveUp(
      "lockstep: this rank cannot reach its supervisor. Did the test close a "
      "file descriptor that was not its own?\n");
}

template <typename T>
T OrGiveUp(absl::StatusOr<T> value) {
  if (!value.ok())
    GiveUp(absl::StrCat(
        "lockstep: this rank cannot go on: ", value.status().message(), "\n"));
  return *std::move(value);
}

Message AwaitReply(std::initializer_list<int> types) {
  absl::StatusOr<std::optional<Message>> received = the_link->channel.Receive();
  if (!received.ok()) LoseLink();
  std::optional<Message>& reply = *received;
  if (!reply || std::ranges::count(types, reply->type) == 0) LoseLink();
  return *std::move(reply);
}

void BeforeWait() {
  TellOfUnseededDraws();
  if (linked_adapter != nullptr) linked_adapter->BeforeWait();
}

Message Meet(std::string_view call, std::string_view ranks,
             absl::Span<const int> fds) {
  AssignmentFor(call);
  if (!IsTheRankItself() || HasFinished()) {
    throw std::logic_error(absl::StrCat(
        "lockstep::", call, " was called ",
        HasFinished() ? "after the test" : "in a process that a rank forked"));
  }
  BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  const JournalSpan span(JournalEntry::kBarrier, call,
                         ranks.empty() ? ++the_link->world_barriers : 0);
  Tell(kBarrier, Has(AllowedNow(), Kind::kDeadlock) ? 0 : gettid(),
       {call, ranks}, fds);
  Message reply = AwaitReply({kBarrierPassed});
  if (!reply.text(0).empty()) {
    throw std::logic_error(std::string(reply.text(0)));
  }
  return reply;
}

void TellProblem(const Problem& problem) {
  TellOfUnseededDraws();
  Tell(kProblem, 0, {ToBytes(problem)});
}

// A flipped bit alone makes no call fail.
bool MayFailCalls(const InjectionPlan& injection_plan) {
  return !injection_plan.expected_deaths.empty() ||
         std::ranges::any_of(injection_plan.faults,
                             [](const PlannedFault& fault) {
                               return fault.action != PlannedFault::kCorrupt;
                             });
}

void TellEventCounts() {
  Tell(kEventCounts, 0, {ToBytes(ActiveInjector()->event_counts())});
}

// The supervisor does the waiting, the freezing and the killing.
void AwaitInjection(const InjectionRequest& request) {
  std::unique_lock<std::mutex> table_lock;
  if (!request.is_hold) {
    const PlannedFault::Action action =
        the_link->assignment.injection_plan.faults[request.index].action;
    if (action == PlannedFault::kKill || action == PlannedFault::kFreeze) {
      TellSanitizerReport();
      TellEventCounts();
      table_lock = SharedCallTable::LockOutOwnThreads();
    }
  }
  // A rank that went on with the fault half done could pass.
  OrGiveUp(Ask(kInjectionRequest, 0, {ToBytes(request)}));
}

}  // namespace

void OpenRankLink(Channel channel) {
  SharedFiles files;
  Assignment received = OrGiveUp(ReceiveAssignment(channel, files));
  the_link = new Link{.channel = std::move(channel),
                      .assignment = std::move(received)};
  Tell(kStarted, the_link->pid);

  const Assignment& assignment = the_link->assignment;
  // Under Yama, the supervisor could not otherwise see how our threads sleep.
  prctl(PR_SET_PTRACER, assignment.supervisor);
  KeepJournal(
      new Journal(OrGiveUp(Journal::Map(files.journal, assignment.world_size))),
      assignment.rank);
  Activate(
      new Injector(assignment.injection_plan, assignment.rank, AwaitInjection));
  if (!files.table.valid()) return;
  SharedCallTable table = OrGiveUp(SharedCallTable::Map(files.table));
  Recorder* recorder = nullptr;
  if (assignment.placement.nodes > 0) {
    recorder = new RelayingRecorder(std::move(table), assignment.rank,
                                    assignment.world_size, TellProblem,
                                    [](const RecorderEvent& event) {
                                      Tell(kRecorderEvent, 0, {ToBytes(event)});
                                    });
  } else {
    recorder = new ComparingRecorder(std::move(table), assignment.rank,
                                     assignment.world_size, TellProblem);
  }
  recorder->BeforeEachCall(TellOfUnseededDraws);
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

void Tell(MessageType type, int64_t number,
          absl::Span<const std::string_view> texts, absl::Span<const int> fds) {
  if (!the_link->channel.Send(type, number, texts, fds)) LoseLink();
}

absl::StatusOr<Message> Ask(MessageType type, int64_t number,
                            absl::Span<const std::string_view> texts) {
  auto ends = Channel::MakePair();
  if (!ends.ok()) return ends.status();
  Tell(type, number, texts, {ends->second.fd()});
  ends->second.Close();
  absl::StatusOr<std::optional<Message>> received = ends->first.Receive();
  if (received.ok()) {
    if (std::optional<Message>& reply = *received) return *std::move(reply);
  }
  return absl::UnavailableError(
      "the supervisor did not reply; it may have no file descriptor free");
}

void TellSanitizerReport() {
  SummaryBuffer buffer;
  const std::string_view summary = TakeSanitizerReport(buffer);
  // A death test may well die of a report.
  if (!summary.empty() && !InDeathTest()) Tell(kSanitizerReport, 0, {summary});
}

void TellOfUnseededDraws() {
  // Rank 0 has Seed() itself, so a test that seeds it so would look unseeded.
  const Assignment& own = the_link->assignment;
  if (GeneratorSeed(own) != own.seed && !the_link->told_of_draws &&
      linked_adapter != nullptr && linked_adapter->DrewUnseeded()) {
    the_link->told_of_draws = true;
    Tell(kDrewUnseeded);
  }
}

void AwaitFutures() {
  BeforeWait();
  OrGiveUp(Ask(kAwaitFutures));
}

void Barrier(std::string_view call) { Meet(call, "", {}); }

std::vector<std::string> Exchange(std::string_view call,
                                  const std::vector<int>& ranks,
                                  std::string_view bytes, bool receive) {
  const Message reply = Meet(call, absl::StrJoin(ranks, ","),
                             {OrThrow(MakePayload(bytes)).get()});
  if (!receive) return {};
  if (reply.fds.empty()) {
    throw std::runtime_error(
        absl::StrCat("lockstep::", call, " found no file descriptor free"));
  }
  return OrThrow(Unbundle(reply.fds[0]));
}

void NoteUseOfCaseState() { the_link->case_state_used = true; }

void NoteEndOfSetUp() {
  the_link->set_up_holds_state = the_link->case_state_used;
}

NextAction FinishAndWait(bool failed, bool would_stay) {
  BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  the_link->finished = true;
  TellEventCounts();
  Tell(kFinished, failed ? 1 : 0,
       {would_stay ? kWouldStay : "", the_link->set_up_holds_state ? "1" : ""});
  const Message reply = AwaitReply({kMayExit, kTearDown, kNextCase});
  if (reply.type == kMayExit)
    return reply.number != 0 ? NextAction::kOrderlyExit : NextAction::kExit;
  the_link->finished = false;
  if (reply.type == kTearDown) return NextAction::kTearDown;
  the_link->told_of_draws = false;
  the_link->assignment.test = reply.text(0);
  the_link->assignment.may_stay = reply.number != 0;
  Tell(kStarted, the_link->pid);
  return NextAction::kNextCase;
}

bool HasFinished() { return the_link->finished; }

}  // namespace lockstep::internal::inline rank
