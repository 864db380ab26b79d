#include "lockstep/harness/test_run.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <map>
#include <numeric>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/harness/deadlock_watch.h"
#include "lockstep/harness/debugger.h"
#include "lockstep/harness/interruption.h"
#include "lockstep/harness/leaks.h"
#include "lockstep/harness/parcels.h"
#include "lockstep/harness/policy.h"
#include "lockstep/harness/rank_environment.h"
#include "lockstep/harness/rank_output.h"
#include "lockstep/harness/stage.h"
#include "lockstep/process/ending.h"
#include "lockstep/process/port.h"
#include "lockstep/process/terminal.h"

namespace lockstep::internal {
namespace {

// How long stopped ranks get to send their stacks, and to act on SIGTERM.
constexpr absl::Duration kStackWait = absl::Milliseconds(500);
constexpr absl::Duration kTerminateWait = absl::Milliseconds(200);

// A rank that floods us gets this many reads before the others get their turn.
// Far more than its channel or its pipe can hold, so one turn also drains them.
constexpr int kMessagesPerTurn = 4096;
constexpr int kOutputReadsPerTurn = 32;

constexpr int kMasterPortIndex = -1;

class TestRun {
 public:
  TestRun(ForkServer& server, const RunOptions& options)
      : server_(server),
        options_(options),
        allowance_(ProcessAllowance(options.assignment.world_size,
                                    options.assignment.backend,
                                    options.spawn)) {
    record_.script = options.assignment.script;
    record_.ranks.resize(options.assignment.world_size);
    for (const int rank : record_.script.mortal_ranks)
      record_.ranks[rank].mortal = true;
    if (!options.run_under.empty()) terminal_.emplace();
  }

  RunResult Run() && {
    SetDeadline(std::max(options_.timeout, allowance_));
    NoteRanksAlive(true);
    StartRanks();
    Watch();
    if (board_) {
      Take(ReadBoard(*board_, record_), record_.calls);
      record_.checked_calls = board_->calls();
    }
    AwaitTheDebugger();
    if (!AllEnded()) StopRanks();
    if (!record_.stop) Take(FindLeaks(server_, record_), record_.leaks);

    const absl::Status killed = server_.KillAll();
    NoteRanksAlive(false);
    if (!killed.ok()) Fail(killed);
    RunResult result{.journal = std::move(journal_),
                     .server_usable = killed.ok(),
                     .out_of_time = record_.DeadlinePassed() &&
                                    Deadline() == options_.latest_deadline};
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      ReadMessages(rank);
      ReadOutput(rank);
      ranks_[rank].output.Finish();
      result.outputs.push_back(ranks_[rank].output.Excerpt());
    }
    result.record = std::move(record_);
    return result;
  }

 private:
  struct Rank {
    Child child;
    RankOutput output;
    Fd parcel;  // What it brought to its barrier.
  };

  void Fail(const absl::Status& status) {
    if (record_.error) return;
    record_.error = {.message = std::string(status.message()),
                     .time = Uptime()};
  }

  template <typename T>
  void Take(absl::StatusOr<T> result, T& value) {
    if (!result.ok()) return Fail(result.status());
    value = *std::move(result);
  }

  void SetDeadline(absl::Duration from_now) {
    deadline_ = Uptime() + from_now - stage_.time_held();
    deadline_length_ = from_now;
  }

  absl::Duration Deadline() const {
    return std::min(deadline_ + stage_.time_held(), options_.latest_deadline);
  }

  std::string DeadlineName() const {
    if (Deadline() < options_.latest_deadline)
      return "the deadline of " + absl::FormatDuration(deadline_length_);
    return "the time left of Bazel's timeout (raise the target's size or "
           "timeout if the test is only slow)";
  }

  absl::StatusOr<int> PortAt(int64_t index) {
    if (!ports_.contains(index)) {
      absl::StatusOr<ReservedPort> port = ReservedPort::Reserve();
      if (!port.ok()) return port.status();
      ports_.emplace(index, *std::move(port));
    }
    return ports_.at(index).number();
  }

  SharedFiles ShareMemory() {
    const int size = options_.assignment.world_size;
    SharedFiles files;
    Take(Journal::Create(size), files.journal);
    if (options_.check) Take(Board::Create(), files.board);
    if (record_.error) return files;
    Take<std::optional<Journal>>(Journal::Map(files.journal, size), journal_);
    if (options_.check)
      Take<std::optional<Board>>(Board::Map(files.board), board_);
    if (board_) deadlocks_.emplace(*board_);
    return files;
  }

  void StartRanks() {
    const SharedFiles files = ShareMemory();
    int master_port = 0;
    Take(PortAt(kMasterPortIndex), master_port);
    Assignment assignment = options_.assignment;
    assignment.supervisor = getpid();
    assignment.longest_life = 3 * std::max(options_.timeout, allowance_);
    for (int rank = 0; rank < assignment.world_size && !record_.error; ++rank) {
      const bool debugged = rank == options_.debug_rank;
      const std::string under = debugged ? options_.run_under : "";
      assignment.rank = rank;
      assignment.await_debugger = debugged && under.empty();
      std::string_view how =
          options_.spawn || !under.empty() ? kBySpawn : kByFork;
      if (debugged && terminal_ && terminal_->granted()) how = kOnTheTerminal;
      absl::StatusOr<Child> child = server_.StartChild(
          rank,
          {how, RankVariables(assignment, master_port, options_.variables),
           under});
      if (!child.ok()) {
        return Fail(absl::UnavailableError(absl::StrCat(
            "rank ", rank, " was not started: ", child.status().message())));
      }
      // For any other error the rank is gone, and the server will say how.
      if (!SendAssignment(child->channel, assignment, files) &&
          errno == ETOOMANYREFS) {
        Fail(absl::ErrnoToStatus(errno, "cannot pass on the checker's memory"));
      }
      RankOutput::Options output{
          .rank = rank, .live = options_.live_output || options_.debug_rank};
      if (!options_.output_dir.empty()) {
        output.log = LogPath(options_.output_dir, assignment.test, rank);
      }
      ranks_.push_back({*std::move(child), RankOutput(std::move(output))});
    }
  }

  bool AllEnded() const {
    return server_gone_ ||
           std::all_of(record_.ranks.begin(),
                       record_.ranks.begin() + std::ssize(ranks_),
                       [](const RankRecord& rank) {
                         return rank.end.has_value() || rank.error.has_value();
                       });
  }

  // Returns when all ranks have ended, or it is time to stop them.
  void Watch() {
    while (!record_.error && !record_.stop && !AllEnded()) {
      absl::Duration next = std::min(LetRanksGoOn(), GiveUpLostLinks());
      next = std::min(next, stage_.Advance());
      const absl::Duration now = Uptime();
      const absl::Duration give_up = GiveUpTime(record_);
      if (Interrupted()) {
        Fail(absl::CancelledError(InterruptionText()));
        record_.stop = {.time = now, .interrupted = true};
      } else if (record_.error || AllEnded()) {
        break;
      } else if (now >= std::min(give_up, Deadline())) {
        record_.stop = {.time = now,
                        .deadline = now >= give_up ? "" : DeadlineName()};
      } else if (deadlocks_ && now >= deadlocks_->next_look()) {
        std::vector<int> stuck;
        Take(deadlocks_->Look(record_), stuck);
        if (!stuck.empty())
          record_.stop = {.time = Uptime(), .stuck = std::move(stuck)};
      } else {
        if (deadlocks_) next = std::min(next, deadlocks_->next_look());
        ReadEvents(std::min({give_up, Deadline(), next}));
      }
    }
    if (record_.error && !record_.stop)
      record_.stop = {.time = record_.error->time};
  }

  // Returns when the next one is due.
  absl::Duration GiveUpLostLinks() {
    absl::Duration next = absl::InfiniteDuration();
    for (RankRecord& rank : record_.ranks) {
      if (LostLinkTime(rank) <= Uptime()) {
        rank.error = {.message =
                          "closed a file descriptor of Lockstep's, or executed "
                          "another program",
                      .time = rank.hung_up.value_or(Uptime())};
      }
      next = std::min(next, LostLinkTime(rank));
    }
    return next;
  }

  void AwaitTheDebugger() {
    if (!options_.debug_rank || record_.error || !record_.stop) return;
    const RankRecord& rank = record_.ranks[*options_.debug_rank];
    if (!IsInADebugger(rank)) return;
    absl::PrintF(
        "The test has %s. Its report follows when the debugger is done with "
        "rank %d.\n",
        record_.Deadlocked() ? "deadlocked" : "failed", *options_.debug_rank);
    std::fflush(stdout);
    while (IsInADebugger(rank) && !server_gone_ && !Interrupted())
      ReadEvents(Uptime() + absl::Milliseconds(100));
  }

  void LetPass(const Release& release) {
    if (record_.ranks[release.ranks[0]].barrier == kStartBarrier) {
      SetDeadline(options_.timeout);
    }
    std::vector<Fd> parcels;
    parcels.reserve(release.ranks.size());
    for (const int rank : release.ranks) {
      record_.ranks[rank].barrier.reset();
      parcels.push_back(std::move(ranks_[rank].parcel));
    }
    absl::StatusOr<Fd> bundle = Fd();
    if (release.mistake.empty() && std::ranges::any_of(parcels, &Fd::valid)) {
      bundle = Bundle(parcels);
    }
    if (!bundle.ok()) return Fail(bundle.status());
    const std::vector<int> fds(bundle->valid() ? 1 : 0, bundle->get());
    for (const int rank : release.ranks) {
      // A rank that is gone has a story of its own.
      if (!ranks_[rank].child.channel.Send(kBarrierPassed, 0, {release.mistake},
                                           fds) &&
          errno == ETOOMANYREFS) {
        Fail(absl::ErrnoToStatus(errno, "cannot pass on a parcel"));
      }
    }
  }

  // Returns when the next rank may exit early.
  absl::Duration LetRanksGoOn() {
    while (const std::optional<Release> release = PassBarrier(record_)) {
      LetPass(*release);
    }

    const bool all_finished = AllFinished(record_);
    const bool orderly = all_finished && !left_early_ && !AnyFailed(record_) &&
                         !record_.AnyAbsent();
    if (all_finished) stage_.EndFrozen();
    absl::Duration next_exit = absl::InfiniteDuration();
    for (size_t i = 0; i < ranks_.size(); ++i) {
      RankRecord& rank = record_.ranks[i];
      if (rank.IsAbsent()) continue;
      if (!rank.may_exit &&
          (all_finished || EarlyExitTime(rank, record_) <= Uptime())) {
        rank.may_exit = true;
        left_early_ = left_early_ || !all_finished;
        ranks_[i].child.channel.Send(kMayExit, orderly ? 1 : 0);
        if (all_finished && Deadline() < Uptime() + allowance_) {
          SetDeadline(allowance_);
        }
      }
      next_exit = std::min(next_exit, EarlyExitTime(rank, record_));
    }
    return next_exit;
  }

  // KillAll() follows with SIGKILL.
  void StopRanks() {
    std::vector<int> all(ranks_.size());
    std::iota(all.begin(), all.end(), 0);
    if (record_.CutShort() || record_.Deadlocked()) {
      server_.Signal(all, kStackRequestSignal);
      ReadEventsFor(kStackWait, [&] {
        return std::ranges::all_of(record_.ranks, [](const RankRecord& rank) {
          return rank.requested_stack || rank.end || rank.IsAbsent();
        });
      });
    }
    stage_.EndFrozen();
    server_.Signal(all, SIGTERM);
    ReadEventsFor(kTerminateWait, [] { return false; });
  }

  void ReadEventsFor(absl::Duration limit, absl::FunctionRef<bool()> enough) {
    const absl::Duration until = Uptime() + limit;
    while (!AllEnded() && !enough() && Uptime() < until) ReadEvents(until);
  }

  // Waits for events, at most until `until`, and takes those that are there.
  void ReadEvents(absl::Duration until) {
    std::vector<pollfd> fds;
    for (const Rank& rank : ranks_) {
      fds.push_back({.fd = rank.child.channel.fd(), .events = POLLIN});
      fds.push_back({.fd = rank.child.output.get(), .events = POLLIN});
    }
    if (!Interrupted())
      fds.push_back({.fd = InterruptionFd(), .events = POLLIN});
    fds.push_back({.fd = server_.fd(), .events = POLLIN});
    if (!PollUntil(absl::MakeSpan(fds), until)) return;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (fds[2 * rank].revents != 0) ReadMessages(static_cast<int>(rank));
      if (fds[2 * rank + 1].revents != 0) ReadOutput(static_cast<int>(rank));
    }
    if (fds.back().revents != 0) ReadEnds();
  }

  void ReadEnds() {
    const absl::StatusOr<std::vector<ChildEnd>> ends = server_.TakeEnds();
    if (!ends.ok()) {
      server_gone_ = true;
      return Fail(ends.status());
    }
    for (const ChildEnd& end : *ends) {
      ReadMessages(end.id);  // Its verdict may still be on the way.
      if (end.status.ok()) {
        ApplyEnd({.status = *end.status, .time = end.time}, end.id, record_);
      } else {
        record_.ranks[end.id].error = {
            .message =
                absl::StrCat("did not start: ", end.status.status().message()),
            .time = end.time};
      }
    }
  }

  void ReadMessages(int rank) {
    Channel& channel = ranks_[rank].child.channel;
    for (int i = 0; i < kMessagesPerTurn && channel.open(); ++i) {
      absl::StatusOr<std::optional<Message>> received =
          channel.Receive(absl::ZeroDuration());
      if (!received.ok()) {
        if (!absl::IsOutOfRange(received.status())) {
          Fail(absl::DataLossError(absl::StrCat(
              "rank ", rank, " wrote to a file descriptor of Lockstep's: ",
              received.status().message())));
        }
        record_.ranks[rank].hung_up = Uptime();
        return channel.Close();
      }
      std::optional<Message>& message = *received;
      if (!message) return;
      if (message->type == kPortRequest) AnswerPortRequest(*message);
      if (message->type == kBarrier && !message->fds.empty()) {
        ranks_[rank].parcel = std::move(message->fds[0]);
      }
      Apply(*message, rank, record_);
      if (message->type == kCue && message->fds.empty()) {
        Fail(absl::ResourceExhaustedError(
            "no file descriptor is free to inject a fault or a delay"));
      } else if (message->type == kCue) {
        stage_.Begin(Channel(std::move(message->fds[0])));
      }
    }
  }

  void AnswerPortRequest(Message& request) {
    if (request.fds.empty()) return;
    const absl::StatusOr<int> port = PortAt(request.number);
    Channel(std::move(request.fds[0]))
        .Send(kPortReply, port.value_or(0), {port.status().message()});
  }

  void ReadOutput(int rank) {
    Fd& pipe = ranks_[rank].child.output;
    for (int i = 0; i < kOutputReadsPerTurn && pipe.valid(); ++i) {
      char buffer[64 * 1024];
      const ssize_t size = read(pipe.get(), buffer, sizeof(buffer));
      if (size < 0) return;
      if (size == 0) return pipe.Reset();
      ranks_[rank].output.Append({buffer, static_cast<size_t>(size)});
    }
  }

  ForkServer& server_;
  const RunOptions& options_;
  const absl::Duration allowance_;
  TestRecord record_;
  Stage stage_{server_, record_, options_.debug_rank};
  std::optional<TerminalLoan> terminal_;
  std::optional<Journal> journal_;
  std::vector<Rank> ranks_;  // Those that were started.
  std::map<int64_t, ReservedPort> ports_;
  std::optional<Board> board_;
  std::optional<DeadlockWatch> deadlocks_;
  absl::Duration deadline_;
  absl::Duration deadline_length_;
  bool left_early_ = false;
  bool server_gone_ = false;
};

}  // namespace

RunResult RunRanks(ForkServer& server, const RunOptions& options) {
  return TestRun(server, options).Run();
}

}  // namespace lockstep::internal
