#include "lockstep/harness/internal/supervisor/test_run.h"

#include <algorithm>
#include <cstdio>
#include <optional>
#include <utility>
#include <variant>

#include "absl/functional/overload.h"
#include "absl/strings/str_format.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/common/rank_environment.h"
#include "lockstep/harness/internal/supervisor/deadlock_watch.h"
#include "lockstep/harness/internal/supervisor/fault_controller.h"
#include "lockstep/harness/internal/supervisor/future_watch.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/report/rank_output.h"
#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/internal/process/terminal.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr int kMasterPortIndex = -1;

// Stacks are named once the ranks have had this much of their grace period.
// Most peers have ended by then, and no child process is needed.
constexpr absl::Duration kEarlyNamingDelay = absl::Milliseconds(100);

absl::StatusOr<int> PortAt(int64_t index, ReusedRanks& reused) {
  if (!reused.ports.contains(index)) {
    LOCKSTEP_ASSIGN_OR_RETURN(ReservedPort port, ReservedPort::Reserve());
    reused.ports.emplace(index, std::move(port));
  }
  return reused.ports.at(index).number();
}

absl::Duration AllowanceOf(const RunOptions& options) {
  return ProcessAllowance(options.assignment.world_size,
                          options.assignment.backend, options.spawn);
}

absl::StatusOr<RankStartRequest> RequestFor(int rank, const RunOptions& options,
                                            ReusedRanks& reused) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int master_port,
                            PortAt(kMasterPortIndex, reused));
  const bool debugged = rank == options.debug_rank;
  RankStartRequest request{.assignment = options.assignment,
                           .master_port = master_port,
                           .variables = VariableBlock(options.variables),
                           .spawn = options.spawn,
                           .run_under = debugged ? options.run_under : ""};
  Assignment& own = request.assignment;
  own.rank = rank;
  own.longest_life = 3 * std::max(options.timeout, AllowanceOf(options));
  own.await_debugger = debugged && request.run_under.empty();
  own.placement = {.local_rank = rank, .local_size = own.world_size};
  return request;
}

// Returns whether somebody may be looking at the rank in a debugger. A debugger
// that started the rank outlives it, so a rank that is gone counts too.
bool IsInADebugger(const RankRecord& rank) {
  return !rank.end && (!InfoOf(rank.pid) || IsTraced(rank.pid));
}

// The supervisor's event loop for one case. Every message and event of a rank
// is entered into a TestRecord. After each batch, Watch() asks the pure
// functions in policy.h what is due, and does it: it lets ranks pass barriers,
// keeps them for the next case or lets them exit. The loop ends when all ranks
// have ended or are kept, or when a failure, a deadlock, the deadline or a
// signal stops the test. Run() then ends whatever is left, and has Judge() turn
// the record into a verdict.
class TestRun final : RankProcesses::Listener, ChildMonitor {
 public:
  TestRun(ReusedRanks& reused, const RunOptions& options)
      : reused_(reused),
        processes_(*reused.processes),
        options_(options),
        allowance_(AllowanceOf(options)) {
    record_.start_time = Uptime();
    record_.spans_nodes = !processes_.PlacementText().empty();
    record_.injection_plan = options.assignment.injection_plan;
    record_.ranks.resize(options.assignment.world_size);
    for (const int rank : record_.injection_plan.expected_deaths)
      record_.ranks[rank].expects_death = true;
    if (!options.run_under.empty()) terminal_.emplace();
    if (processes_.table() == nullptr) return;
    if (!reused.nccl) reused.nccl.emplace(options.assignment.world_size);
    deadlocks_.emplace(processes_, *reused.nccl, options.assignment.backend);
  }

  RunResult Run() && {
    SetDeadline(std::max(options_.timeout, allowance_));
    NoteRanksAlive(true);
    StartRanks();
    Watch();
    if (record_.AllAt(RankStage::kKept)) {
      processes_.Suspend();
    } else {
      ReadCalls();
      AwaitTheDebugger();
      if (!AllEnded()) StopRanks();
      processes_.End(/*find_leaks=*/!record_.stop, *this);
    }
    NoteRanksAlive(false);
    ++reused_.cases_run;
    reused_.checked_calls += record_.checked_calls;
    RunResult result{.read_journal = processes_.journal_reader(),
                     .symbolizer = std::move(symbolizer_),
                     .out_of_time = record_.DeadlinePassed() &&
                                    Deadline() == options_.latest_deadline};
    for (Rank& rank : ranks_) {
      rank.output.Finish();
      result.outputs.push_back(rank.output.Excerpt());
    }
    result.verdict = Judge(record_);
    result.record = std::move(record_);
    return result;
  }

 private:
  struct Rank {
    RankOutput output;
    Fd payload;  // What the rank brought to its barrier.
  };

  // Records the first error of the harness's own. Does nothing if `status` is
  // OK.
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
    deadline_ = Uptime() + from_now - faults_.time_held();
    deadline_length_ = from_now;
  }

  absl::Duration Deadline() const {
    return std::min(deadline_ + faults_.time_held(), options_.latest_deadline);
  }

  std::string DeadlineName() const {
    if (Deadline() < options_.latest_deadline)
      return "the deadline of " + absl::FormatDuration(deadline_length_);
    return "the time left of Bazel's timeout (raise the target's size or "
           "timeout if the test is only slow)";
  }

  void ReadCalls() {
    if (processes_.table() == nullptr) return;
    Take(ReadCallTable(*processes_.table(), record_), record_.calls);
    if (!record_.stop)
      record_.nccl_hang = deadlocks_->FindNcclHang(record_, /*at_once=*/true);
    record_.failed_waits = deadlocks_->FailedWaits(record_.calls);
    record_.checked_calls = processes_.table()->calls() - reused_.checked_calls;
  }

  absl::Status StartRank(int rank) {
    const Assignment& common = options_.assignment;
    if (reused_.cases_run > 0)
      return processes_.Send(
          rank, to_rank::NextCase{common.test, common.may_be_reused}, Fd());
    LOCKSTEP_ASSIGN_OR_RETURN(RankStartRequest request,
                              RequestFor(rank, options_, reused_));
    request.on_the_terminal =
        rank == options_.debug_rank && terminal_ && terminal_->granted();
    Assignment& own = request.assignment;
    own.history.restarts = record_.ranks[rank].restarts;
    for (int i = 0; i < std::ssize(own.injection_plan.faults); ++i)
      own.injection_plan.faults[i].has_fired = record_.HasFired(i);
    return processes_.Start(std::move(request));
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
    if (reused_.cases_run > 0) Fail(processes_.PrepareForCase());
    if (std::exchange(reused_.prestarted, false)) started_ = common.world_size;
    while (started_ < common.world_size && !record_.error) {
      Fail(StartRank(started_));
      if (!record_.error) ++started_;
    }
  }

  void RestartIfDue(int rank) {
    if (record_.stop || !MayRestart(record_.ranks[rank])) return;
    ApplyRestart(rank, Uptime(), record_);
    Fail(StartRank(rank));
  }

  bool AllEnded() const {
    return ranks_lost_ ||
           std::all_of(record_.ranks.begin(), record_.ranks.begin() + started_,
                       [](const RankRecord& rank) {
                         return rank.end.has_value() || rank.error.has_value();
                       });
  }

  // Answers the ranks at kCaseFinished. Returns true if all of them are kept.
  bool DecideOnReuse() {
    if (record_.AllAt(RankStage::kCaseFinished)) ReadCalls();
    if (FitForAnotherCase(record_)) {
      for (RankRecord& rank : record_.ranks) rank.stage = RankStage::kKept;
      return true;
    }
    if (!MustTearDown(record_, Uptime())) return false;
    for (int i = 0; i < started_; ++i) {
      RankRecord& rank = record_.ranks[i];
      if (rank.stage != RankStage::kCaseFinished) continue;
      rank.stage = RankStage::kTearingDown;
      Fail(processes_.Send(i, to_rank::TearDown(), Fd()));
    }
    return false;
  }

  // Returns once all ranks have ended or are kept, or it is time to stop them.
  void Watch() {
    while (!record_.error && !record_.stop && !AllEnded()) {
      if (DecideOnReuse()) return;
      absl::Duration next = std::min(LetRanksGoOn(), GiveUpLostLinks());
      next = std::min({next, faults_.Advance(), futures_.Advance()});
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
        record_.nccl_hang = deadlocks_->FindNcclHang(record_, !stuck.empty());
        if (!stuck.empty() || record_.nccl_hang)
          record_.stop = {.time = Uptime(), .stuck = std::move(stuck)};
      } else {
        if (deadlocks_) next = std::min(next, deadlocks_->next_look());
        ReadEvents(
            std::min({give_up, Deadline(), next, NameStacksIfDue(give_up)}));
        for (int rank = 0; rank < started_; ++rank) RestartIfDue(rank);
      }
    }
    if (record_.error && !record_.stop)
      record_.stop = {.time = record_.error->time};
  }

  // Begins to name the stacks that the report would show if the test were
  // stopped now. Returns the Uptime() at which to call it again.
  absl::Duration NameStacksIfDue(absl::Duration give_up) {
    if (symbolizer_ != nullptr) return absl::InfiniteDuration();
    const absl::Duration due = give_up - kGracePeriod + kEarlyNamingDelay;
    if (Uptime() < due) return due;
    TestRecord stopped = record_;
    stopped.stop = {.time = Uptime()};
    if (const SharedCallTable* table = processes_.table())
      stopped.calls =
          ReadCallTable(*table, record_).value_or(CallTableSnapshot());
    symbolizer_ = std::make_unique<EarlySymbolizer>(StacksOf(Judge(stopped)),
                                                    kSymbolizeLimit);
    return absl::InfiniteDuration();
  }

  // Fails the ranks that live on without their channel. Returns the Uptime() at
  // which to call it again.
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
    while (IsInADebugger(rank) && !ranks_lost_ && !Interrupted())
      ReadEvents(Uptime() + absl::Milliseconds(100));
  }

  void LetPass(const Release& release) {
    const RankRecord& first = record_.ranks[release.ranks[0]];
    if (first.barrier == kStartBarrier && first.restarts == 0) {
      SetDeadline(options_.timeout);
      record_.has_begun = release.mistake.empty();
    }
    if (deadlocks_) deadlocks_->OnBarrierPassed(release.ranks);
    std::vector<Fd> payloads;
    payloads.reserve(release.ranks.size());
    const to_rank::BarrierPassed passed{release.mistake,
                                        reused_.group_numbers + 1};
    if (release.mistake.empty()) reused_.group_numbers += first.barrier_numbers;
    ApplyBarrierPassed(release.ranks, record_);
    for (const int rank : release.ranks)
      payloads.push_back(std::move(ranks_[rank].payload));
    absl::StatusOr<Fd> bundle = Fd();
    if (release.mistake.empty() && std::ranges::any_of(payloads, &Fd::valid)) {
      bundle = Bundle(payloads);
    }
    if (!bundle.ok()) return Fail(bundle.status());
    for (const int rank : release.ranks)
      Fail(processes_.Send(rank, passed, *bundle));
  }

  // Lets ranks pass their barriers and exit. Returns the Uptime() at which the
  // next rank may exit early.
  absl::Duration LetRanksGoOn() {
    while (const std::optional<Release> release = PassBarrier(record_)) {
      LetPass(*release);
    }

    const bool all_finished = AllFinished(record_);
    const bool orderly = all_finished && !left_early_ && !AnyFailed(record_) &&
                         !record_.LostAProcess();
    if (all_finished) faults_.EndFrozen();
    absl::Duration next_exit = absl::InfiniteDuration();
    for (int i = 0; i < started_; ++i) {
      RankRecord& rank = record_.ranks[i];
      if (rank.IsAbsent()) continue;
      if (rank.stage == RankStage::kFinished &&
          (all_finished || EarlyExitTime(rank, record_) <= Uptime())) {
        rank.stage = RankStage::kExiting;
        left_early_ = left_early_ || !all_finished;
        Fail(processes_.Send(i, to_rank::MayExit{orderly}, Fd()));
        if (all_finished && Deadline() < Uptime() + allowance_) {
          SetDeadline(allowance_);
        }
      }
      next_exit = std::min(next_exit, EarlyExitTime(rank, record_));
    }
    return next_exit;
  }

  // RankProcesses::End() follows this with SIGKILL.
  void StopRanks() {
    if (record_.CutShort() || record_.Deadlocked()) {
      RequestStacks([&] {
        return std::ranges::all_of(record_.ranks, [](const RankRecord& rank) {
          return rank.has_all_stacks || rank.end || rank.IsAbsent();
        });
      });
    }
    faults_.EndFrozen();
    Terminate();
  }

  bool NothingToAwait() const override { return AllEnded(); }

  void ReadEvents(absl::Duration until) override {
    processes_.Await(until, *this);
  }

  void SignalAll(int signal) override {
    processes_.Signal(AllRanks(started_), signal);
  }

  void OnMessage(int rank, Received<to_supervisor::Message> received,
                 ReplyFunction reply) override {
    const to_supervisor::Message& message = received.message;
    Apply(message, received.time, rank, record_);
    if (deadlocks_) deadlocks_->OnMessage(rank, message, record_);
    if (const auto* request =
            std::get_if<to_supervisor::PortRequest>(&message)) {
      // Without a reply channel, it is the rank that reports the error.
      if (!reply) return;
      const absl::StatusOr<int> port = PortAt(request->index, reused_);
      reply(to_rank::PortReply{port.value_or(0),
                               std::string(port.status().message())});
    } else if (HasReplyChannel(message) && !reply) {
      Fail(absl::ResourceExhaustedError(
          "no file descriptor is free to answer a rank that waits"));
    } else if (std::holds_alternative<to_supervisor::AwaitCase>(message)) {
      reply(to_rank::Resume());
    } else if (std::holds_alternative<InjectionRequest>(message)) {
      faults_.Begin(std::move(reply));
    } else if (std::holds_alternative<to_supervisor::AwaitFutures>(message)) {
      futures_.Begin(rank, std::move(reply));
    } else if (std::holds_alternative<to_supervisor::EnterBarrier>(message) &&
               !received.fds.empty()) {
      ranks_[rank].payload = std::move(received.fds[0]);
    }
  }

  void OnEvent(RankEvent event) override {
    std::visit(absl::Overload{[&](rank_event::Output& output) {
                                ranks_[output.rank].output.Append(output.bytes);
                              },
                              [&](rank_event::HungUp& hung_up) {
                                record_.ranks[hung_up.rank].hung_up = Uptime();
                              },
                              [&](ChildEnd& end) { ApplyEnd(end, record_); },
                              [&](Leak& leak) {
                                record_.leaks.push_back(std::move(leak));
                              },
                              [&](rank_event::Error& error) {
                                ranks_lost_ = ranks_lost_ || error.ranks_lost;
                                Fail(absl::UnavailableError(error.message));
                              }},
               event);
  }

  ReusedRanks& reused_;
  RankProcesses& processes_;
  const RunOptions& options_;
  const absl::Duration allowance_;
  TestRecord record_;
  FaultController faults_{processes_, record_, options_.debug_rank};
  FutureWatch futures_{processes_, record_};
  std::optional<TerminalLoan> terminal_;
  std::vector<Rank> ranks_;
  int started_ = 0;
  std::optional<DeadlockWatch> deadlocks_;
  std::unique_ptr<EarlySymbolizer> symbolizer_;
  absl::Duration deadline_;
  absl::Duration deadline_length_;
  bool left_early_ = false;
  bool ranks_lost_ = false;
};

}  // namespace

std::vector<const TestRecord*> RunResult::Records() const {
  std::vector<const TestRecord*> records;
  records.reserve(earlier_phases.size() + 1);
  for (const TestRecord& earlier : earlier_phases) records.push_back(&earlier);
  records.push_back(&record);
  return records;
}

std::string RunResult::HarnessErrorText() const {
  if (record.error) return record.error->message;
  return out_of_time ? "Bazel's timeout was used up" : "";
}

absl::Status Prestart(ReusedRanks& reused, const RunOptions& options) {
  for (int rank = 0; rank < options.assignment.world_size; ++rank) {
    LOCKSTEP_ASSIGN_OR_RETURN(RankStartRequest request,
                              RequestFor(rank, options, reused));
    request.assignment.prestarted = true;
    LOCKSTEP_RETURN_IF_ERROR(reused.processes->Start(std::move(request)));
  }
  reused.prestarted = true;
  return absl::OkStatus();
}

RunResult RunRanks(ReusedRanks& reused, const RunOptions& options) {
  RunResult result = TestRun(reused, options).Run();
  if (!result.record.AllAt(RankStage::kKept)) reused = {};
  return result;
}

}  // namespace lockstep::internal::inline supervisor
