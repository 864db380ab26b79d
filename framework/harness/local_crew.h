// The ranks on this machine.

#ifndef LOCKSTEP_HARNESS_LOCAL_CREW_H_
#define LOCKSTEP_HARNESS_LOCAL_CREW_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/crew.h"
#include "lockstep/harness/host.h"

namespace lockstep::internal {

// Makes SharedDirIn(common_dir) anew.
absl::Status RenewSharedDir(const std::filesystem::path& common_dir);

class LocalCrew final : public Crew {
 public:
  // A host has one crew at a time, and must outlive it.
  static absl::StatusOr<std::unique_ptr<LocalCrew>> Make(Host& host,
                                                         int world_size,
                                                         bool check);

  LocalCrew(const LocalCrew&) = delete;
  ~LocalCrew() override;

  absl::Status Start(RankOrder order) override;
  absl::Status Send(int rank, MessageType type, int64_t number,
                    std::string_view text, const Fd& parcel) override;
  void Signal(absl::Span<const int> ranks, int signal) override;
  void Await(absl::Duration until, Events& events) override {
    AwaitBeside({}, until, events);
  }
  std::vector<ThreadInfo> Threads(int rank) override;
  absl::Status Renew() override { return RenewSharedDir(dir_); }
  void End(bool find_leaks, Events& events) override;
  const Board* board() const override { return board_ ? &*board_ : nullptr; }
  PageReader pages() const override;

  // Returns also when one of `others` can be read.
  void AwaitBeside(const std::vector<int>& others, absl::Duration until,
                   Events& events);

  // Tells of what the rank has sent so far.
  void ReadMessages(int rank, Events& events);

 private:
  LocalCrew(Host& host, int world_size, std::filesystem::path dir);

  absl::Status ShareMemory(bool check);
  void ReadOutput(int rank, Events& events);
  void ReadEnds(Events& events);

  Host& host_;
  const int world_size_;
  const std::filesystem::path dir_;
  SharedFiles files_;
  std::shared_ptr<Journal> journal_;
  std::optional<Board> board_;
  std::map<int, Child> ranks_;
  std::map<int, pid_t> pids_;  // By rank.
  bool server_gone_ = false;
  bool ended_ = false;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_LOCAL_CREW_H_
