// Starts, watches and stops the workers of one launch.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_JOB_H_
#define LOCKSTEP_LAUNCH_INTERNAL_JOB_H_

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/ipc/port.h"
#include "lockstep/internal/monitor/supervisor/child_connections.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/launch/internal/launch_checker.h"
#include "lockstep/launch/internal/outcome.h"
#include "lockstep/launch/internal/protocol.h"
#include "lockstep/launch/internal/servers.h"

namespace lockstep::internal::inline launch {

// The launcher's side of one launch. A Job borrows a fork server, has it start
// the workers, and sends each worker the same order. Wait() then enters their
// messages into WorkerRecords until all have exited, one has failed, the
// checker has found a deadlock, or the time is up. It stops the workers that
// are left, and throws the error that outcome.h derives from the records. A Job
// has no thread, so nothing is read between Start() and Wait().
//
// All methods report errors by throwing.
class Job final : ChildMonitor,
                  ChildConnections<to_launcher::Message>::Listener {
 public:
  struct Options {
    StartMethod method;
    int workers = 1;
    int first_rank = 0;
    bool whole_world = true;  // False if other nodes have workers too.
    absl::Duration timeout;
  };

  // Does not start a worker yet.
  Job(const Options& options, WorkerMain worker_main);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  // Kills the workers that are left. If one has failed by itself and nobody has
  // called Wait(), it fails the running test, or else says so on stderr.
  ~Job();

  // The directory and the port stay reserved until the job is destroyed.
  const std::filesystem::path& dir() const { return dir_.path(); }
  int ReservePort();

  void Start(const SegmentList& order);

  // Signals all workers. It is safe to call while another thread is in Wait().
  void Kill(int signal);

  // Returns the workers' results once all are gone, or throws LaunchError.
  std::vector<SegmentList> Wait();

 private:
  struct Limit {
    absl::Duration since;
    absl::Duration length;
  };

  bool AllEnded() const;
  bool WasReported(const LaunchError& error) const;
  Limit NextLimit() const;
  std::optional<LaunchError> Watch();
  NamedStacks Stacks() const;
  void EndAll();
  void EndUnwaited();

  bool NothingToAwait() const override { return !error_.ok() || AllEnded(); }
  void ReadEvents(absl::Duration until) override;
  void SignalAll(int signal) override { Kill(signal); }

  void OnMessage(int index, Received<to_launcher::Message> received) override;
  void OnChannelClosed(int index, const absl::Status& error) override;
  void OnEnd(const ChildEnd& end) override { records_[end.id].end = end; }
  void OnServerLost(const absl::Status& error) override;

  const Options options_;
  std::unique_ptr<Server> server_;
  PrivateDir dir_;
  std::optional<ReservedPort> port_;
  absl::Duration start_time_;
  ChildConnections<to_launcher::Message> connections_;
  WorkerRecords records_;
  std::vector<SegmentList> results_;
  absl::Status error_;  // An error of the launcher's own, not of a worker.
  std::optional<LaunchChecker> checker_;
  // The Uptime() of the first Kill().
  std::atomic<int64_t> first_signal_ns_ = INT64_MAX;
  bool waited_ = false;
  bool reusable_ = false;
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_JOB_H_
