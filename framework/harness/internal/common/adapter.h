// The interface through which the harness uses LibTorch without including it.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_

#include <string>

#include "lockstep/cluster/cluster.h"
#include "lockstep/harness/internal/common/protocol.h"

namespace lockstep::internal::inline harness {

// framework/expect implements this. Every method may throw, unless it says
// otherwise.
class Adapter {
 public:
  virtual ~Adapter() = default;

  // These two are called in a node's supervisor. Publish() writes to the
  // master's TCPStore, and first starts that store unless the launcher hosts
  // it. LookUp() reads from it, and returns an empty string for a missing key.
  virtual void Publish(const Cluster& cluster, const std::string& key,
                       const std::string& value) = 0;
  virtual std::string LookUp(const Cluster& cluster,
                             const std::string& key) = 0;

  // The remaining methods are called in a rank.

  // Sets the thread count, the seeds and the device, and connects the process
  // group if the world has one.
  virtual void Enter(const Assignment& assignment) = 0;

  // Marks the groups made so far as those of the set-up, which Renew() keeps.
  virtual void KeepGroups() = 0;

  // Prepares a reused rank for its next case: seeds the generators again, and
  // drops the subgroups and the store of the previous case.
  virtual void Renew(const Assignment& assignment) = 0;

  // Is called before the calling thread waits for other ranks.
  virtual void BeforeWait() = 0;

  // Returns whether the rank has drawn from a LibTorch generator that the test
  // has not seeded itself. It is fast, and does not throw.
  virtual bool DrewUnseeded() = 0;

  // Waits for the work queued on the rank's GPU, and throws if any failed.
  virtual void AwaitDevice() = 0;

  // Releases what the end of the process would not. Unless `orderly` is set,
  // peers may not take part, and work may be stuck.
  virtual void Leave(bool orderly) = 0;
};

// This is set before main(), and is null in a program without LibTorch.
inline Adapter* linked_adapter = nullptr;

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_
