// The seam through which LibTorch joins a harness that does not include it.

#ifndef LOCKSTEP_HARNESS_ADAPTER_H_
#define LOCKSTEP_HARNESS_ADAPTER_H_

#include "lockstep/harness/protocol.h"

namespace lockstep::internal {

// All of it is called in a rank, and may throw.
class Adapter {
 public:
  virtual ~Adapter() = default;

  // Sets threads, seeds and the device, and connects the group if there is to
  // be one.
  virtual void Enter(const Assignment& assignment) = 0;

  // The calling thread is about to wait for other ranks.
  virtual void BeforeWait() = 0;

  // Waits for the work queued on the rank's GPU, and throws if any failed.
  virtual void AwaitDevice() = 0;

  // Releases what the end of the process would not. Unless `orderly`, peers may
  // not take part and work may be stuck.
  virtual void Leave(bool orderly) = 0;
};

// Null in a program without LibTorch. Set before main().
inline Adapter* linked_adapter = nullptr;

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_ADAPTER_H_
