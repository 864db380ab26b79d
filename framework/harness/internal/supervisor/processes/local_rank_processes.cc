#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <utility>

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

ReplyFunction TakeAnswerer(Message& message) {
  if ((message.type != kPortRequest && message.type != kInjectionRequest &&
       message.type != kAwaitFutures) ||
      message.fds.empty())
    return nullptr;
  const auto channel = std::make_shared<Channel>(std::move(message.fds[0]));
  message.fds.clear();
  return [channel](MessageType type, int64_t number, std::string_view text) {
    channel->Send(type, number, {text});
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
  absl::Status status = processes->Renew();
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

absl::Status LocalRankProcesses::Start(RankStartRequest order) {
  Assignment& assignment = order.assignment;
  assignment.supervisor = getpid();
  assignment.dir = dir_;
  if (assignment.common_dir.empty()) assignment.common_dir = dir_;
  if (assignment.placement.nodes > 0) {
    assignment.placement.interface =
        absl::NullSafeStringView(std::getenv("GLOO_SOCKET_IFNAME"));
  }
  absl::StatusOr<Child> child = launcher_.StartRank(order);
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

absl::Status LocalRankProcesses::Send(int rank, MessageType type,
                                      int64_t number, std::string_view text,
                                      const Fd& payload) {
  const std::vector<int> fds(payload.valid() ? 1 : 0, payload.get());
  if (ranks_.contains(rank) &&
      !ranks_[rank].channel.Send(type, number, {text}, fds) &&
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
                                     absl::Duration until, Events& events) {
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
    if (fd++->revents != 0) ReadMessages(rank, events);
    if (fd++->revents != 0) ReadOutput(rank, events);
  }
  if (fds.back().revents != 0) ReadEnds(events);
}

void LocalRankProcesses::ReadEnds(Events& events) {
  const absl::StatusOr<std::vector<ChildEnd>> ends =
      launcher_.server().TakeEnds();
  if (!ends.ok()) {
    server_gone_ = true;
    return events.OnLoss(ends.status());
  }
  for (const ChildEnd& end : *ends) {
    ReadMessages(end.id, events);  // Its verdict may still be on the way.
    events.OnEnd(end);
  }
}

void LocalRankProcesses::ReadMessages(int rank, Events& events) {
  Channel& channel = ranks_[rank].channel;
  for (int i = 0; i < kMessagesPerTurn && channel.open(); ++i) {
    absl::StatusOr<std::optional<Message>> received =
        channel.Receive(absl::ZeroDuration());
    if (!received.ok()) {
      if (!absl::IsOutOfRange(received.status())) {
        events.OnError(absl::DataLossError(absl::StrCat(
            "rank ", rank, " wrote to a file descriptor of Lockstep's: ",
            received.status().message())));
      }
      events.OnHangUp(rank);
      return channel.Close();
    }
    std::optional<Message>& message = *received;
    if (!message) return;
    if (message->type == kStarted)
      pids_[rank] = static_cast<pid_t>(message->number);
    // If the rank stays, what comes later is the next case's.
    if (message->type == kFinished) ReadOutput(rank, events);
    ReplyFunction answer = TakeAnswerer(*message);
    events.OnMessage(rank, *std::move(message), std::move(answer));
  }
}

void LocalRankProcesses::ReadOutput(int rank, Events& events) {
  Fd& pipe = ranks_[rank].output;
  for (int i = 0; i < kOutputReadsPerTurn && pipe.valid(); ++i) {
    char buffer[64 * 1024];
    const ssize_t size = read(pipe.get(), buffer, sizeof(buffer));
    if (size < 0) return;
    if (size == 0) return pipe.Reset();
    events.OnOutput(rank, {buffer, static_cast<size_t>(size)});
  }
}

void LocalRankProcesses::End(bool find_leaks, Events& events) {
  if (find_leaks) {
    const absl::StatusOr<std::vector<Leak>> leaks =
        FindLeaks(launcher_.server(), pids_);
    if (!leaks.ok()) events.OnError(leaks.status());
    for (const Leak& leak : leaks.value_or(std::vector<Leak>()))
      events.OnLeak(leak);
  }
  ended_ = true;
  if (const absl::Status killed = launcher_.KillAll(); !killed.ok())
    events.OnError(killed);
  for (const auto& [rank, child] : ranks_) {
    ReadMessages(rank, events);
    ReadOutput(rank, events);
  }
}

PageReader LocalRankProcesses::pages() const {
  return [journal = journal_, size = world_size_] {
    std::vector<Journal::Page> pages(size);
    for (int rank = 0; rank < size; ++rank) pages[rank] = journal->Read(rank);
    return pages;
  };
}

}  // namespace lockstep::internal::inline processes
