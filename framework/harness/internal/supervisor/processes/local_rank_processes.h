// The ranks on this machine.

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

namespace lockstep::internal::inline processes {

// Makes SharedDirIn(common_dir) anew.
absl::Status RenewSharedDir(const std::filesystem::path& common_dir);

class LocalRankProcesses final : public RankProcesses {
 public:
  // A host has one crew at a time, and must outlive it.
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

  // Returns also when one of `others` can be read.
  void AwaitBeside(const std::vector<int>& others, absl::Duration until,
                   Listener& listener);

  // Tells of what the rank has sent so far.
  void ReadMessages(int rank, Listener& listener);

 private:
  LocalRankProcesses(RankLauncher& launcher, int world_size,
                     std::filesystem::path dir);

  absl::Status ShareMemory(bool check);
  void ReadOutput(int rank, Listener& listener);
  void ReadEnds(Listener& listener);

  RankLauncher& launcher_;
  const int world_size_;
  const std::filesystem::path dir_;
  SharedFiles files_;
  std::shared_ptr<Journal> journal_;
  std::optional<SharedCallTable> table_;
  std::map<int, Child> ranks_;
  std::map<int, pid_t> pids_;  // By rank.
  bool server_gone_ = false;
  bool ended_ = false;
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LOCAL_RANK_PROCESSES_H_
