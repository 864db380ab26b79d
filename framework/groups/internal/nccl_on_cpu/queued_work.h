// The work of a call or a batch on NCCL-on-CPU.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_QUEUED_WORK_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_QUEUED_WORK_H_

#include <exception>
#include <functional>
#include <vector>

#include "ATen/core/ivalue.h"
#include "torch/csrc/distributed/c10d/Work.hpp"

namespace lockstep::internal::inline groups {

// Unlike on Gloo, the works of sends and receives can be polled too, and have
// futures. Whatever orders a CUDA stream after the call on NCCL blocks the
// thread here, as the thread is what uses the result.
//
// A wait returns once the call has left its stream. A send does that when its
// data is buffered, but polls and futures see it end only when it is received.
class QueuedWork final : public c10d::Work {
 public:
  // `abort_group` is called for abort() and when a wait times out, as on NCCL.
  QueuedWork(c10d::OpType type, std::vector<at::Tensor> outputs,
             std::function<void()> abort_group);

  void LeaveStream();
  // Ends the work, with success if `error` is null. Only the first call counts.
  void End(const std::exception_ptr& error);
  void AwaitEnd();

  bool wait(std::chrono::milliseconds timeout) override;
  // This waits too, but does not throw the call's error.
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  void abort() override { abort_group_(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  using Callback = std::function<void(const std::exception_ptr& error)>;

  // Returns `future`. If it is null, makes one of `type`, and has `complete`
  // called once the work has ended.
  c10::intrusive_ptr<c10::ivalue::Future> FutureOf(
      c10::intrusive_ptr<c10::ivalue::Future>& future, c10::TypePtr type,
      std::function<void(c10::ivalue::Future&, const std::exception_ptr&)>
          complete);

  const std::vector<at::Tensor> outputs_;
  const std::function<void()> abort_group_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  c10::intrusive_ptr<c10::ivalue::Future> future_result_;
  std::vector<Callback> at_end_;
  bool left_stream_ = false;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_QUEUED_WORK_H_
