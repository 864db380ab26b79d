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
#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline processes {
namespace {

// A rank that floods us gets this many reads before the others get their turn.
// Far more than its channel or its pipe can hold, so one turn also drains them.
constexpr int kMessagesPerTurn = 4096;
constexpr int kOutputReadsPerTurn = 32;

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
  const absl::StatusOr<std::filesystem::path> dir = launcher.Prepare();
  if (!dir.ok()) return dir.status();
  std::unique_ptr<LocalRankProcesses> processes(
      new LocalRankProcesses(launcher, world_size, *dir));
  absl::Status status = processes->PrepareForCase();
  if (status.ok()) status = processes->ShareMemory(check);
  if (!status.ok()) return status;
  return processes;
}

LocalRankProcesses::~LocalRankProcesses() {
  if (!ended_) launcher_.KillAll().IgnoreError();
  ClearShmLedger(dir_.parent_path());
  RemoveTree(dir_);
}

absl::Status LocalRankProcesses::ShareMemory(bool check) {
  absl::StatusOr<Fd> file = Journal::Create(world_size_);
  if (!file.ok()) return file.status();
  files_.journal = *std::move(file);
  absl::StatusOr<Journal> journal = Journal::Map(files_.journal, world_size_);
  if (!journal.ok()) return journal.status();
  journal_ = std::make_shared<Journal>(*std::move(journal));
  if (!check) return absl::OkStatus();

  file = SharedCallTable::Create();
  if (!file.ok()) return file.status();
  files_.table = *std::move(file);
  absl::StatusOr<SharedCallTable> table = SharedCallTable::Map(files_.table);
  if (!table.ok()) return table.status();
  table_ = *std::move(table);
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
  const Channel& channel =
      (ranks_[assignment.rank] = *std::move(child)).channel;
  // For any other error the rank is gone, and the server will say how.
  if (!SendAssignment(channel, assignment, files_) && errno == ETOOMANYREFS)
    return absl::ErrnoToStatus(errno, "cannot pass on the checker's memory");
  return absl::OkStatus();
}

absl::Status LocalRankProcesses::Send(int rank, const to_rank::Message& message,
                                      const Fd& payload) {
  const std::vector<int> fds(payload.valid() ? 1 : 0, payload.get());
  if (ranks_.contains(rank) &&
      !ranks_[rank].channel.Send<to_rank::Message>(message, fds) &&
      errno == ETOOMANYREFS) {
    return absl::ErrnoToStatus(errno, "cannot pass on a parcel");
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

void LocalRankProcesses::AwaitBeside(const std::vector<int>& others,
                                     absl::Duration until, Listener& listener) {
  std::vector<pollfd> fds;
  const auto watch = [&](int fd) {
    fds.push_back({.fd = fd, .events = POLLIN});
  };
  for (const auto& [rank, child] : ranks_) {
    watch(child.channel.fd());
    watch(child.output.get());
  }
  for (const int fd : others) watch(fd);
  if (!Interrupted()) watch(InterruptionFd());
  watch(server_gone_ ? -1 : launcher_.server().fd());
  if (!PollUntil(absl::MakeSpan(fds), until)) return;
  auto fd = fds.begin();
  for (const auto& [rank, child] : ranks_) {
    if (fd++->revents != 0) ReadMessages(rank, listener);
    if (fd++->revents != 0) ReadOutput(rank, listener);
  }
  if (fds.back().revents != 0) ReadEnds(listener);
}

void LocalRankProcesses::ReadEnds(Listener& listener) {
  const absl::StatusOr<std::vector<ChildEnd>> ends =
      launcher_.server().TakeEnds();
  if (!ends.ok()) {
    server_gone_ = true;
    return listener.OnEvent(RanksLostEvent(ends.status()));
  }
  for (const ChildEnd& end : *ends) {
    ReadMessages(end.id, listener);  // Its verdict may still be on the way.
    listener.OnEvent(end);
  }
}

void LocalRankProcesses::ReadMessages(int rank, Listener& listener) {
  Channel& channel = ranks_[rank].channel;
  for (int i = 0; i < kMessagesPerTurn && channel.open(); ++i) {
    auto received =
        channel.Receive<to_supervisor::Message>(absl::ZeroDuration());
    if (!received.ok()) {
      if (!absl::IsOutOfRange(received.status())) {
        listener.OnEvent(rank_event::Error{absl::StrCat(
            "rank ", rank, " wrote to a file descriptor of Lockstep's: ",
            received.status().message())});
      }
      listener.OnEvent(rank_event::HungUp{rank});
      return channel.Close();
    }
    if (!*received) return;
    const to_supervisor::Message& message = (*received)->message;
    if (const auto* started = std::get_if<ChildStarted>(&message))
      pids_[rank] = started->pid;
    if (std::holds_alternative<to_supervisor::CaseFinished>(message))
      ReadOutput(rank, listener);
    ReplyFunction reply = TakeReplyFunction(**received);
    listener.OnMessage(rank, **std::move(received), std::move(reply));
  }
}

void LocalRankProcesses::ReadOutput(int rank, Listener& listener) {
  Fd& pipe = ranks_[rank].output;
  for (int i = 0; i < kOutputReadsPerTurn && pipe.valid(); ++i) {
    char buffer[64 * 1024];
    const ssize_t size = read(pipe.get(), buffer, sizeof(buffer));
    if (size < 0) return;
    if (size == 0) return pipe.Reset();
    listener.OnEvent(rank_event::Output{rank, std::string(buffer, size)});
  }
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
  for (const auto& [rank, child] : ranks_) {
    ReadMessages(rank, listener);
    ReadOutput(rank, listener);
  }
}

JournalReader LocalRankProcesses::journal_reader() const {
  return [journal = journal_, size = world_size_] {
    std::vector<Journal::Page> pages(size);
    for (int rank = 0; rank < size; ++rank) pages[rank] = journal->Read(rank);
    return pages;
  };
}

}  // namespace lockstep::internal::inline processes
