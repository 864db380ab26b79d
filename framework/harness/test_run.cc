#include "lockstep/harness/test_run.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/harness/deadlock_watch.h"
#include "lockstep/harness/debugger.h"
#include "lockstep/harness/future_watch.h"
#include "lockstep/harness/interruption.h"
#include "lockstep/harness/parcels.h"
#include "lockstep/harness/policy.h"
#include "lockstep/harness/rank_environment.h"
#include "lockstep/harness/rank_output.h"
#include "lockstep/harness/stage.h"
#include "lockstep/process/ending.h"
#include "lockstep/process/terminal.h"

namespace lockstep::internal {
namespace {

// How long stopped ranks get to send their stacks, and to act on SIGTERM.
constexpr absl::Duration kStackWait = absl::Milliseconds(500);
constexpr absl::Duration kTerminateWait = absl::Milliseconds(200);

constexpr int kMasterPortIndex = -1;

class TestRun final : Crew::Events {
 public:
  TestRun(Team& team, const RunOptions& options)
      : team_(team),
        crew_(*team.crew),
        options_(options),
        allowance_(ProcessAllowance(options.assignment.world_size,
                                    options.assignment.backend,
                                    options.spawn)) {
    record_.spans_nodes = !crew_.Seating().empty();
    record_.script = options.assignment.script;
    record_.ranks.resize(options.assignment.world_size);
    for (const int rank : record_.script.mortal_ranks)
      record_.ranks[rank].mortal = true;
    if (!options.run_under.empty()) terminal_.emplace();
    if (crew_.board() != nullptr) deadlocks_.emplace(crew_);
  }

  RunResult Run() && {
    SetDeadline(std::max(options_.timeout, allowance_));
    NoteRanksAlive(true);
    StartRanks();
    Watch();
    if (stays_) {
      crew_.Rest();
    } else {
      ReadCalls();
      AwaitTheDebugger();
      if (!AllEnded()) StopRanks();
      crew_.End(/*find_leaks=*/!record_.stop, *this);
    }
    NoteRanksAlive(false);
    team_.has_run = true;
    team_.checked_calls += record_.checked_calls;
    RunResult result{.pages = crew_.pages(),
                     .stays = stays_,
                     .out_of_time = record_.DeadlinePassed() &&
                                    Deadline() == options_.latest_deadline};
    for (Rank& rank : ranks_) {
      rank.output.Finish();
      result.outputs.push_back(rank.output.Excerpt());
    }
    result.record = std::move(record_);
    return result;
  }

 private:
  struct Rank {
    RankOutput output;
    Fd parcel;  // What it brought to its barrier.
  };

  // Does nothing if it is OK.
  void Fail(const absl::Status& status) {
    if (status.ok() || record_.error) return;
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
    if (!team_.ports.contains(index)) {
      absl::StatusOr<ReservedPort> port = ReservedPort::Reserve();
      if (!port.ok()) return port.status();
      team_.ports.emplace(index, *std::move(port));
    }
    return team_.ports.at(index).number();
  }

  void ReadCalls() {
    if (crew_.board() == nullptr) return;
    Take(ReadBoard(*crew_.board(), record_), record_.calls);
    record_.failed_waits = deadlocks_->FailedWaits(record_.calls);
    record_.checked_calls = crew_.board()->calls() - team_.checked_calls;
  }

  absl::Status StartRank(int rank) {
    const Assignment& common = options_.assignment;
    if (team_.has_run)
      return crew_.Send(rank, kNextCase, common.may_stay ? 1 : 0, common.test,
                        Fd());
    const absl::StatusOr<int> master_port = PortAt(kMasterPortIndex);
    if (!master_port.ok()) return master_port.status();
    const bool debugged = rank == options_.debug_rank;
    RankOrder order{
        .assignment = common,
        .master_port = *master_port,
        .variables = VariableBlock(options_.variables),
        .spawn = options_.spawn,
        .under = debugged ? options_.run_under : "",
        .on_the_terminal = debugged && terminal_ && terminal_->granted()};
    Assignment& own = order.assignment;
    own.rank = rank;
    own.longest_life = 3 * std::max(options_.timeout, allowance_);
    own.await_debugger = debugged && order.under.empty();
    own.seat = {.local_rank = rank, .local_size = own.world_size};
    return crew_.Start(std::move(order));
  }

  void StartRanks() {
    const Assignment& common = options_.assignment;
    for (int rank = 0; rank < common.world_size; ++rank) {
      RankOutput::Options output{
          .rank = rank, .live = options_.live_output || options_.debug_rank};
      if (!options_.output_dir.empty()) {
        output.log = LogPath(options_.output_dir, common.test, rank);
      }
      ranks_.push_back({RankOutput(std::move(output))});
    }
    if (team_.has_run) Fail(crew_.Renew());
    while (started_ < common.world_size && !record_.error) {
      Fail(StartRank(started_));
      if (!record_.error) ++started_;
    }
  }

  bool AllEnded() const {
    return lost_ ||
           std::all_of(record_.ranks.begin(), record_.ranks.begin() + started_,
                       [](const RankRecord& rank) {
                         return rank.end.has_value() || rank.error.has_value();
                       });
  }

  // Returns whether the ranks stay. Those that would and may not go on to tear
  // down, and finish again.
  bool DecideOnStaying() {
    if (AllWouldStay(record_) && !tearing_down_) {
      ReadCalls();
      stays_ = FitForAnotherCase(record_);
      for (RankRecord& rank : record_.ranks) rank.stays = stays_;
    }
    if (stays_) return true;
    tearing_down_ =
        tearing_down_ || AllFinished(record_) ||
        std::ranges::any_of(record_.ranks, [&](const RankRecord& rank) {
          return EarlyExitTime(rank, record_) <= Uptime();
        });
    for (int i = 0; i < started_ && tearing_down_; ++i) {
      RankRecord& rank = record_.ranks[i];
      if (!std::exchange(rank.would_stay, false)) continue;
      rank.finished.reset();
      Fail(crew_.Send(i, kTearDown, 0, "", Fd()));
    }
    return false;
  }

  // Returns when all ranks have ended or stay, or it is time to stop them.
  void Watch() {
    while (!record_.error && !record_.stop && !AllEnded()) {
      if (DecideOnStaying()) return;
      absl::Duration next = std::min(LetRanksGoOn(), GiveUpLostLinks());
      next = std::min({next, stage_.Advance(), futures_.Advance()});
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
        crew_.Await(std::min({give_up, Deadline(), next}), *this);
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
    while (IsInADebugger(rank) && !lost_ && !Interrupted())
      crew_.Await(Uptime() + absl::Milliseconds(100), *this);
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
    for (const int rank : release.ranks)
      Fail(crew_.Send(rank, kBarrierPassed, 0, release.mistake, *bundle));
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
    for (int i = 0; i < started_; ++i) {
      RankRecord& rank = record_.ranks[i];
      if (rank.IsAbsent()) continue;
      if (!rank.may_exit && !rank.would_stay &&
          (all_finished || EarlyExitTime(rank, record_) <= Uptime())) {
        rank.may_exit = true;
        left_early_ = left_early_ || !all_finished;
        Fail(crew_.Send(i, kMayExit, orderly ? 1 : 0, "", Fd()));
        if (all_finished && Deadline() < Uptime() + allowance_) {
          SetDeadline(allowance_);
        }
      }
      next_exit = std::min(next_exit, EarlyExitTime(rank, record_));
    }
    return next_exit;
  }

  // Crew::End() follows with SIGKILL.
  void StopRanks() {
    std::vector<int> all(started_);
    std::iota(all.begin(), all.end(), 0);
    if (record_.CutShort() || record_.Deadlocked()) {
      crew_.Signal(all, kStackRequestSignal);
      ReadEventsFor(kStackWait, [&] {
        return std::ranges::all_of(record_.ranks, [](const RankRecord& rank) {
          return rank.requested_stack || rank.end || rank.IsAbsent();
        });
      });
    }
    stage_.EndFrozen();
    crew_.Signal(all, SIGTERM);
    ReadEventsFor(kTerminateWait, [] { return false; });
  }

  void ReadEventsFor(absl::Duration limit, absl::FunctionRef<bool()> enough) {
    const absl::Duration until = Uptime() + limit;
    while (!AllEnded() && !enough() && Uptime() < until)
      crew_.Await(until, *this);
  }

  void OnMessage(int rank, Message message, Answerer answer) override {
    if (message.type == kPortRequest && answer) {
      const absl::StatusOr<int> port = PortAt(message.number);
      answer(kPortReply, port.value_or(0), port.status().message());
    }
    if (message.type == kBarrier && !message.fds.empty()) {
      ranks_[rank].parcel = std::move(message.fds[0]);
    }
    Apply(message, rank, record_);
    if (message.type != kCue && message.type != kAwaitFutures) return;
    if (!answer) {
      return Fail(absl::ResourceExhaustedError(
          "no file descriptor is free to answer a rank that waits"));
    }
    message.type == kCue ? stage_.Begin(std::move(answer))
                         : futures_.Begin(rank, std::move(answer));
  }

  void OnOutput(int rank, std::string_view bytes) override {
    ranks_[rank].output.Append(bytes);
  }

  void OnHangUp(int rank) override { record_.ranks[rank].hung_up = Uptime(); }

  void OnEnd(const ChildEnd& end) override {
    if (end.status.ok()) {
      return ApplyEnd({.status = *end.status, .time = end.time}, end.id,
                      record_);
    }
    record_.ranks[end.id].error = {
        .message =
            absl::StrCat("did not start: ", end.status.status().message()),
        .time = end.time};
  }

  void OnLeak(Leak leak) override { record_.leaks.push_back(std::move(leak)); }

  void OnError(const absl::Status& status) override { Fail(status); }

  void OnLoss(const absl::Status& status) override {
    lost_ = true;
    Fail(status);
  }

  Team& team_;
  Crew& crew_;
  const RunOptions& options_;
  const absl::Duration allowance_;
  TestRecord record_;
  Stage stage_{crew_, record_, options_.debug_rank};
  FutureWatch futures_{crew_, record_};
  std::optional<TerminalLoan> terminal_;
  std::vector<Rank> ranks_;
  int started_ = 0;
  std::optional<DeadlockWatch> deadlocks_;
  absl::Duration deadline_;
  absl::Duration deadline_length_;
  bool left_early_ = false;
  bool lost_ = false;
  bool stays_ = false;
  bool tearing_down_ = false;
};

}  // namespace

RunResult RunRanks(Team& team, const RunOptions& options) {
  return TestRun(team, options).Run();
}

}  // namespace lockstep::internal
