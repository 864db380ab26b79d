// Gloo's backend without a heap race that LibTorch has.
//
// Each worker thread of ProcessGroupGloo assigns the name of the call that it
// has completed to one shared string, without a lock. That corrupts the heap if
// the name is too long to be stored in the string itself, as those of the
// coalesced all-gathers and of the sparse allreduce are.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CONNECT_SAFE_GLOO_H_
#define LOCKSTEP_GROUPS_INTERNAL_CONNECT_SAFE_GLOO_H_

#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"

namespace lockstep::internal::inline groups {

// Returns options that make Gloo listen on `interface` if that is set, and
// otherwise on `address`.
c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> GlooOptions(
    const std::string& address, const std::string& interface);

// A worker may start a call the moment that it is queued. So the calls with
// long names are made on a second backend that shares our connections and has
// no workers. Their works are given the type of a call with a short name, and
// then moved to our queue. Everything else about them is unchanged.
class SafeGloo : public c10d::ProcessGroupGloo {
 public:
  using ProcessGroupGloo::ProcessGroupGloo;

  c10::intrusive_ptr<c10d::Work> allreduce(
      std::vector<at::Tensor>& tensors,
      const c10d::AllreduceOptions& options) override;

  // The flat coalesced all-gather calls this too.
  c10::intrusive_ptr<c10d::Work> allgather_coalesced(
      std::vector<std::vector<at::Tensor>>& outputs,
      std::vector<at::Tensor>& inputs,
      const c10d::AllgatherOptions& options) override;

 private:
  c10::intrusive_ptr<c10d::Work> QueueAs(
      c10d::OpType type, absl::FunctionRef<void(SafeGloo& idle)> make_call);

  std::mutex idle_mutex_;
  c10::intrusive_ptr<SafeGloo> idle_;  // Made when it is first needed.
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_SAFE_GLOO_H_
