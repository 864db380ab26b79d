// The seam through which LibTorch joins a harness that does not include it.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_

#include <string>

#include "lockstep/cluster/cluster.h"
#include "lockstep/harness/internal/common/protocol.h"

namespace lockstep::internal::inline harness {

// All of it may throw.
class Adapter {
 public:
  virtual ~Adapter() = default;

  // In a node's supervisor: writes to the master's TCPStore, which it first
  // serves unless the launcher does; and reads from it, or returns nothing.
  virtual void Publish(const Cluster& cluster, const std::string& key,
                       const std::string& value) = 0;
  virtual std::string LookUp(const Cluster& cluster,
                             const std::string& key) = 0;

  // The rest is called in a rank.

  // Sets threads, seeds and the device, and connects the group if there is to
  // be one.
  virtual void Enter(const Assignment& assignment) = 0;

  // The groups so far are those of the set-up, and outlast Renew().
  virtual void KeepGroups() = 0;

  // For a rank that has stayed: seeds again, and drops the subgroups and the
  // store of the case before.
  virtual void Renew(const Assignment& assignment) = 0;

  // The calling thread is about to wait for other ranks.
  virtual void BeforeWait() = 0;

  // Whether the rank has drawn from a generator of LibTorch's that the test has
  // not seeded itself. It is quick, and does not throw.
  virtual bool DrewUnseeded() = 0;

  // Waits for the work queued on the rank's GPU, and throws if any failed.
  virtual void AwaitDevice() = 0;

  // Releases what the end of the process would not. Unless `orderly`, peers may
  // not take part and work may be stuck.
  virtual void Leave(bool orderly) = 0;
};

// Null in a program without LibTorch. Set before main().
inline Adapter* linked_adapter = nullptr;

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_ADAPTER_H_
