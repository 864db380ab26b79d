#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/processes/leaks.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline processes {
namespace {

ReplyFunction TakeReplyFunction(Received<to_supervisor::Message>& received) {
  if (!HasReplyChannel(received.message) || received.fds.empty())
    return nullptr;
  const auto channel = std::make_shared<Channel>(std::move(received.fds[0]));
  received.fds.clear();
  return [channel](const to_rank::Message& reply) {
    channel->Send<to_rank::Message>(reply);
  };
}

}  // namespace

// Turns the events of child processes into those of ranks.
class LocalRankProcesses::Translator final : public Connections::Listener {
 public:
  Translator(LocalRankProcesses& processes, RankProcesses::Listener& listener)
      : processes_(processes), listener_(listener) {}

  void OnMessage(int rank, Received<to_supervisor::Message> received) override {
    if (const auto* started = std::get_if<ChildStarted>(&received.message))
      processes_.pids_[rank] = started->pid;
    // What the rank has printed so far belongs to the case that it has
    // finished.
    if (std::holds_alternative<to_supervisor::CaseFinished>(received.message))
      processes_.connections_.ReadOutput(rank, *this);
    ReplyFunction reply = TakeReplyFunction(received);
    listener_.OnMessage(rank, std::move(received), std::move(reply));
  }

  void OnOutput(int rank, std::string_view bytes) override {
    listener_.OnEvent(rank_event::Output{rank, std::string(bytes)});
  }

  void OnChannelClosed(int rank, const absl::Status& error) override {
    if (!error.ok()) {
      listener_.OnEvent(rank_event::Error{absl::StrCat(
          "rank ", rank,
          " wrote to a file descriptor of Lockstep's: ", error.message())});
    }
    listener_.OnEvent(rank_event::HungUp{rank});
  }

  void OnEnd(const ChildEnd& end) override {
    // A restart would replace the pipe.
    processes_.connections_.ReadOutput(end.id, *this);
    listener_.OnEvent(end);
  }

  void OnServerLost(const absl::Status& error) override {
    listener_.OnEvent(RanksLostEvent(error));
  }

 private:
  LocalRankProcesses& processes_;
  RankProcesses::Listener& listener_;
};

absl::Status RenewSharedDir(const std::filesystem::path& common_dir) {
  const std::filesystem::path dir = SharedDirIn(common_dir);
  RemoveTree(dir);
  std::error_code error;
  if (std::filesystem::create_directories(dir, error)) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "cannot make ", common_dir.native(), ": ",
      error ? error.message() : "an earlier case's files cannot be removed"));
}

LocalRankProcesses::LocalRankProcesses(RankLauncher& launcher, int world_size,
                                       std::filesystem::path dir)
    : launcher_(launcher), world_size_(world_size), dir_(std::move(dir)) {}

absl::StatusOr<std::unique_ptr<LocalRankProcesses>> LocalRankProcesses::Make(
    RankLauncher& launcher, int world_size, bool check) {
  LOCKSTEP_ASSIGN_OR_RETURN(const std::filesystem::path dir,
                            launcher.Prepare());
  std::unique_ptr<LocalRankProcesses> processes(
      new LocalRankProcesses(launcher, world_size, dir));
  LOCKSTEP_RETURN_IF_ERROR(processes->PrepareForCase());
  LOCKSTEP_RETURN_IF_ERROR(processes->ShareMemory(check));
  return processes;
}

LocalRankProcesses::~LocalRankProcesses() {
  if (!ended_) launcher_.KillAll().IgnoreError();
  ClearShmLedger(dir_.parent_path());
  RemoveTree(dir_);
}

absl::Status LocalRankProcesses::ShareMemory(bool check) {
  LOCKSTEP_ASSIGN_OR_RETURN(files_.journal, Journal::Create(world_size_));
  LOCKSTEP_ASSIGN_OR_RETURN(Journal journal,
                            Journal::Map(files_.journal, world_size_));
  journal_ = std::make_shared<Journal>(std::move(journal));
  if (!check) return absl::OkStatus();

  LOCKSTEP_ASSIGN_OR_RETURN(files_.table, SharedCallTable::Create());
  LOCKSTEP_ASSIGN_OR_RETURN(table_, SharedCallTable::Map(files_.table));
  return absl::OkStatus();
}

absl::Status LocalRankProcesses::Start(RankStartRequest request) {
  Assignment& assignment = request.assignment;
  assignment.supervisor_pid = getpid();
  assignment.check_calls = files_.table.valid();
  assignment.dir = dir_;
  if (assignment.common_dir.empty()) assignment.common_dir = dir_;
  if (assignment.placement.nodes > 0) {
    assignment.placement.interface =
        absl::NullSafeStringView(std::getenv("GLOO_SOCKET_IFNAME"));
  }
  absl::StatusOr<Child> child = launcher_.StartRank(request);
  if (!child.ok()) {
    return absl::UnavailableError(
        absl::StrCat("rank ", assignment.rank,
                     " was not started: ", child.status().message()));
  }
  const Channel& channel = connections_.Add(assignment.rank, *std::move(child));
  // After any other error the rank is gone, and the fork server will report
  // how.
  if (!SendAssignment(channel, assignment, files_) && errno == ETOOMANYREFS)
    return absl::ErrnoToStatus(errno, "cannot pass on the checker's memory");
  return absl::OkStatus();
}

absl::Status LocalRankProcesses::Send(int rank, const to_rank::Message& message,
                                      const Fd& payload) {
  const std::vector<int> fds(payload.valid() ? 1 : 0, payload.get());
  if (!connections_.channel(rank).Send<to_rank::Message>(message, fds) &&
      errno == ETOOMANYREFS) {
    return absl::ErrnoToStatus(errno, "cannot pass on a payload");
  }
  return absl::OkStatus();
}

void LocalRankProcesses::Signal(absl::Span<const int> ranks, int signal) {
  launcher_.server().Signal(ranks, signal);
}

std::vector<ThreadInfo> LocalRankProcesses::Threads(int rank) {
  return pids_.contains(rank) ? ThreadsOf(pids_[rank])
                              : std::vector<ThreadInfo>();
}

void LocalRankProcesses::AwaitBeside(std::vector<int> other_fds,
                                     absl::Duration until, Listener& listener) {
  if (!Interrupted()) other_fds.push_back(InterruptionFd());
  Translator translator(*this, listener);
  connections_.Await(launcher_.server(), other_fds, until, translator);
}

void LocalRankProcesses::ReadMessages(int rank, Listener& listener) {
  Translator translator(*this, listener);
  connections_.ReadMessages(rank, translator);
}

void LocalRankProcesses::End(bool find_leaks, Listener& listener) {
  if (find_leaks) {
    const absl::StatusOr<std::vector<Leak>> leaks =
        FindLeaks(launcher_.server(), pids_);
    if (!leaks.ok()) listener.OnEvent(ErrorEvent(leaks.status()));
    for (const Leak& leak : leaks.value_or(std::vector<Leak>()))
      listener.OnEvent(leak);
  }
  ended_ = true;
  if (const absl::Status killed = launcher_.KillAll(); !killed.ok())
    listener.OnEvent(ErrorEvent(killed));
  Translator translator(*this, listener);
  connections_.ReadAll(translator);
}

JournalReader LocalRankProcesses::journal_reader() const {
  return [journal = journal_, size = world_size_] {
    std::vector<Journal::Page> pages(size);
    for (int rank = 0; rank < size; ++rank) pages[rank] = journal->Read(rank);
    return pages;
  };
}

}  // namespace lockstep::internal::inline processes
