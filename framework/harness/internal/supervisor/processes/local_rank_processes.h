// The processes of the ranks on this machine.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LOCAL_RANK_PROCESSES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LOCAL_RANK_PROCESSES_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/internal/monitor/supervisor/child_connections.h"

namespace lockstep::internal::inline processes {

// Replaces SharedDirIn(common_dir) by an empty directory.
absl::Status RenewSharedDir(const std::filesystem::path& common_dir);

// Owns what the ranks on one machine share: a private directory, the journal
// and the checker's call table. It has the RankLauncher start each rank, sends
// the rank its Assignment, and from then on reads its channel and its output.
class LocalRankProcesses final : public RankProcesses {
 public:
  // `launcher` must outlive the result, and can serve only one at a time.
  static absl::StatusOr<std::unique_ptr<LocalRankProcesses>> Make(
      RankLauncher& launcher, int world_size, bool check);

  LocalRankProcesses(const LocalRankProcesses&) = delete;
  ~LocalRankProcesses() override;

  absl::Status Start(RankStartRequest request) override;
  absl::Status Send(int rank, const to_rank::Message& message,
                    const Fd& payload) override;
  void Signal(absl::Span<const int> ranks, int signal) override;
  void Await(absl::Duration until, Listener& listener) override {
    AwaitBeside({}, until, listener);
  }
  std::vector<ThreadInfo> Threads(int rank) override;
  absl::Status PrepareForCase() override { return RenewSharedDir(dir_); }
  void End(bool find_leaks, Listener& listener) override;
  const SharedCallTable* table() const override {
    return table_ ? &*table_ : nullptr;
  }
  JournalReader journal_reader() const override;

  const std::filesystem::path& dir() const { return dir_; }

  // Like Await(), but also returns when one of `other_fds` is readable.
  void AwaitBeside(std::vector<int> other_fds, absl::Duration until,
                   Listener& listener);

  // Delivers the messages that the rank has sent so far.
  void ReadMessages(int rank, Listener& listener);

 private:
  using Connections = ChildConnections<to_supervisor::Message>;
  class Translator;

  LocalRankProcesses(RankLauncher& launcher, int world_size,
                     std::filesystem::path dir);

  absl::Status ShareMemory(bool check);

  RankLauncher& launcher_;
  const int world_size_;
  const std::filesystem::path dir_;
  SharedFiles files_;
  std::shared_ptr<Journal> journal_;
  std::optional<SharedCallTable> table_;
  Connections connections_;
  std::map<int, pid_t> pids_;  // By rank.
  bool ended_ = false;
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LOCAL_RANK_PROCESSES_H_
