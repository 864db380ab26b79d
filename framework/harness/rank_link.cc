#include "lockstep/harness/rank_link.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/recorder.h"
#include "lockstep/check/scopes.h"
#include "lockstep/harness/adapter.h"
#include "lockstep/harness/parcels.h"
#include "lockstep/process/or_throw.h"

namespace lockstep::internal {
namespace {

struct Link {
  Channel channel;
  Assignment assignment;
  pid_t pid = getpid();
  std::mutex reply_mutex;  // Held by the one thread that awaits a reply.
  std::atomic<bool> finished = false;
};

// Never destroyed, as other threads may use it until the process is gone.
Link* the_link = nullptr;

[[noreturn]] void LoseLink() {
  constexpr int kStatus = 70;
  constexpr std::string_view kText =
      "lockstep: this rank cannot reach its supervisor. Did the test close a "
      "file descriptor that was not its own?\n";
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, kText.data(), kText.size());
  _exit(kStatus);
}

Message AwaitReply(MessageType type) {
  absl::StatusOr<std::optional<Message>> received = the_link->channel.Receive();
  if (!received.ok()) LoseLink();
  std::optional<Message>& reply = *received;
  if (!reply || reply->type != type) LoseLink();
  return *std::move(reply);
}

Message Meet(std::string_view call, std::string_view ranks,
             absl::Span<const int> fds) {
  AssignmentFor(call);
  if (!IsTheRankItself() || HasFinished()) {
    throw std::logic_error(absl::StrCat(
        "lockstep::", call, " was called ",
        HasFinished() ? "after the test" : "in a process that a rank forked"));
  }
  if (linked_adapter != nullptr) linked_adapter->BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  Tell(kBarrier, Has(AllowedNow(), Kind::kDeadlock) ? 0 : gettid(),
       {call, ranks}, fds);
  Message reply = AwaitReply(kBarrierPassed);
  if (!reply.text(0).empty()) {
    throw std::logic_error(std::string(reply.text(0)));
  }
  return reply;
}

void TellProblem(const Problem& problem) {
  Tell(kProblem, 0, {ToBytes(problem)});
}

void StartChecker(const Fd& file) {
  absl::StatusOr<Board> board = Board::Map(file);
  if (!board.ok()) {
    return TellProblem({.sentence = std::string(board.status().message()),
                        .whole_sentence = true});
  }
  const Assignment& assignment = the_link->assignment;
  Activate(new Recorder(*std::move(board), assignment.rank,
                        assignment.world_size, TellProblem));
}

}  // namespace

void OpenRankLink(Channel channel) {
  Fd board;
  absl::StatusOr<Assignment> assignment = ReceiveAssignment(channel, board);
  if (!assignment.ok()) LoseLink();
  the_link = new Link{.channel = std::move(channel),
                      .assignment = *std::move(assignment)};
  Tell(kStarted, the_link->pid);
  if (board.valid()) StartChecker(board);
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

void Barrier(std::string_view call) { Meet(call, "", {}); }

std::vector<std::string> Exchange(std::string_view call,
                                  const std::vector<int>& ranks,
                                  std::string_view bytes, bool receive) {
  const Message reply =
      Meet(call, absl::StrJoin(ranks, ","), {OrThrow(MakeParcel(bytes)).get()});
  if (!receive) return {};
  if (reply.fds.empty()) {
    throw std::runtime_error(
        absl::StrCat("lockstep::", call, " found no file descriptor free"));
  }
  return OrThrow(Unbundle(reply.fds[0]));
}

bool FinishAndWait(bool failed) {
  if (linked_adapter != nullptr) linked_adapter->BeforeWait();
  const std::scoped_lock lock(the_link->reply_mutex);
  the_link->finished = true;
  Tell(kFinished, failed ? 1 : 0);
  return AwaitReply(kMayExit).number != 0;
}

bool HasFinished() { return the_link->finished; }

}  // namespace lockstep::internal
