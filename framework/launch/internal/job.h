// Starts, watches and stops the workers of one launch.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_JOB_H_
#define LOCKSTEP_LAUNCH_INTERNAL_JOB_H_

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "lockstep/internal/ipc/port.h"
#include "lockstep/launch/internal/launch_checker.h"
#include "lockstep/launch/internal/outcome.h"
#include "lockstep/launch/internal/protocol.h"
#include "lockstep/launch/internal/servers.h"

namespace lockstep::internal::inline launch {

// Throws what it cannot do.
class Job {
 public:
  struct Options {
    StartMethod method;
    int workers = 1;
    int first_rank = 0;
    bool whole_world = true;  // False if other nodes have workers too.
    absl::Duration timeout;
  };

  // Starts no worker yet.
  Job(const Options& options, WorkerMain worker_main);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  // Kills the workers that are left. If one has failed by itself and nobody has
  // called Wait(), it fails the running test, or else says so on stderr.
  ~Job();

  // Both are ours until the job is destroyed.
  const std::filesystem::path& dir() const { return dir_.path(); }
  int ReservePort();

  void Start(const SegmentList& order);

  // Safe while another thread is in Wait().
  void Kill(int signal);

  // Returns the workers' results once all are gone, or throws LaunchError.
  std::vector<SegmentList> Wait();

 private:
  struct Limit {
    absl::Duration since;
    absl::Duration length;
  };

  bool All(absl::FunctionRef<bool(const WorkerRecord&)> holds) const;
  bool AllEnded() const;
  Limit NextLimit() const;
  std::optional<LaunchError> Watch();
  NamedStacks Stacks() const;
  void ReadEventsFor(absl::Duration limit, absl::FunctionRef<bool()> enough);
  void ReadEvents(absl::Duration until);
  void ReadMessages(int index);
  void ReadEnds();
  void EndAll();
  void EndUnwaited();

  const Options options_;
  std::unique_ptr<Server> server_;
  PrivateDir dir_;
  std::optional<ReservedPort> port_;
  absl::Duration start_time_;
  std::vector<Channel> channels_;
  WorkerRecords records_;
  std::vector<SegmentList> results_;
  absl::Status problem_;  // One that is not a worker's.
  std::optional<LaunchChecker> checker_;
  // The Uptime() of the first Kill().
  std::atomic<int64_t> first_signal_ns_ = INT64_MAX;
  bool waited_ = false;
  bool reusable_ = false;
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_JOB_H_
