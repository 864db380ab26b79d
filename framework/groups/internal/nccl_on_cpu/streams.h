// The streams, connections and batches of one NCCL-on-CPU backend.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_STREAMS_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_STREAMS_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "lockstep/check/nccl_mode.h"
#include "lockstep/groups/internal/nccl_on_cpu/gloo_link.h"
#include "lockstep/groups/internal/nccl_on_cpu/queued_work.h"
#include "lockstep/groups/internal/nccl_on_cpu/task_queue.h"

namespace lockstep::internal::inline groups {

// Queues calls as ProcessGroupNCCL does. Each stream is a thread that runs one
// call or batch after another on a GlooLink. In the mode kLazyAndEager, a call
// waits only for what it would wait for in both modes. The checker finds the
// rest from the order of the calls.
//
// It is thread-safe, except that a batch belongs to one thread.
class CpuStreams {
 public:
  using Collective = std::function<void(GlooLink&)>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  CpuStreams(c10::intrusive_ptr<c10d::Backend> gloo, NcclMode mode);

  c10d::Backend& gloo() const { return link_->gloo(); }
  NcclMode mode() const { return mode_; }
  void MakeEager() { mode_ = NcclMode::kEager; }

  // Unless `async` is set, waits for the call and returns null.
  WorkPtr AddCollective(c10d::OpType type, Tensors outputs, bool async,
                        Collective run);
  // Returns null in a batch. The first transfer with a peer in each direction
  // blocks until that peer makes its own.
  WorkPtr AddTransfer(const at::Tensor& tensor, int peer, bool sends);

  void StartBatch();
  // Returns null if the batch is empty, or if its last call was not `async`.
  WorkPtr EndBatch();

  // These two wait until all calls have ended. After the second, calls throw.
  void AwaitAll();
  void Shutdown();
  // Fails all calls that have not ended. Later calls throw.
  void Abort();

 private:
  // One call, or one batch.
  struct Job {
    std::vector<Transfer> transfers;
    std::vector<Collective> collectives;
    bool async = true;
  };
  class PendingWorks;

  // Returns those of the transfers that make a connection.
  std::vector<Transfer> FirstTransfersOf(const Job& job);
  WorkPtr Submit(Job job, int stream, c10d::OpType type, Tensors outputs);

  const std::shared_ptr<GlooLink> link_;
  const std::shared_ptr<PendingWorks> pending_;
  std::atomic<NcclMode> mode_;
  std::optional<Job> batch_;

  std::mutex mutex_;
  std::map<int, TaskQueue> streams_;  // By the peer, or by kGroupStream.
  // The peer, direction and communicator of each connection.
  std::set<std::tuple<int, bool, int>> connections_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_STREAMS_H_
