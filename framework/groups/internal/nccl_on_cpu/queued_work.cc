#include "lockstep/groups/internal/nccl_on_cpu/queued_work.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "ATen/core/jit_type.h"

namespace lockstep::internal::inline groups {

using c10::ivalue::Future;

namespace {

// A peer can end this wait. If the checker does not know of it, only a timeout
// shows the supervisor that the thread is not blocked within its process.
void AwaitFlag(std::condition_variable& changed,
               std::unique_lock<std::mutex>& lock, const bool& flag) {
  while (!flag) changed.wait_for(lock, std::chrono::hours(1));
}

}  // namespace

QueuedWork::QueuedWork(c10d::OpType type, std::vector<at::Tensor> outputs,
                       std::function<void()> abort_group)
    : Work(-1, type),
      outputs_(std::move(outputs)),
      abort_group_(std::move(abort_group)) {}

void QueuedWork::LeaveStream() {
  const std::scoped_lock lock(mutex_);
  left_stream_ = true;
  cv_.notify_all();
}

void QueuedWork::End(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (std::exchange(completed_, true)) return;
  left_stream_ = true;
  exception_ = error;
  // A callback of a future may wait for a later call, so it must not run on a
  // stream's thread.
  for (Callback& callback : std::exchange(at_end_, {}))
    std::thread(std::move(callback), error).detach();
  lock.unlock();
  cv_.notify_all();
}

void QueuedWork::AwaitEnd() {
  std::unique_lock lock(mutex_);
  AwaitFlag(cv_, lock, completed_);
}

void QueuedWork::synchronize() {
  std::unique_lock lock(mutex_);
  AwaitFlag(cv_, lock, left_stream_);
}

bool QueuedWork::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout) {
    std::unique_lock lock(mutex_);
    if (!cv_.wait_for(lock, timeout, [&] { return left_stream_; })) {
      lock.unlock();
      End(std::make_exception_ptr(
          c10::DistBackendError({__func__, __FILE__, __LINE__},
                                c10::str("Timed out waiting ", timeout.count(),
                                         "ms for a call on nccl_on_cpu"))));
      if (exception()) abort_group_();
    }
  }
  synchronize();
  if (const std::exception_ptr error = exception())
    std::rethrow_exception(error);
  return true;
}

c10::intrusive_ptr<Future> QueuedWork::FutureOf(
    c10::intrusive_ptr<Future>& future, c10::TypePtr type,
    std::function<void(Future&, const std::exception_ptr&)> complete) {
  const std::scoped_lock lock(mutex_);
  if (future) return future;
  future = c10::make_intrusive<Future>(std::move(type));
  if (completed_) {
    complete(*future, exception_);
  } else {
    at_end_.emplace_back(
        [future, complete = std::move(complete)](
            const std::exception_ptr& error) { complete(*future, error); });
  }
  return future;
}

c10::intrusive_ptr<Future> QueuedWork::getFuture() {
  return FutureOf(
      future_, c10::ListType::ofTensors(),
      [outputs = outputs_](Future& future, const std::exception_ptr& error) {
        error ? future.setError(error) : future.markCompleted(outputs);
      });
}

c10::intrusive_ptr<Future> QueuedWork::getFutureResult() {
  return FutureOf(
      future_result_, c10::AnyEnumType::get(),
      [](Future& future, const std::exception_ptr& error) {
        future.markCompleted(static_cast<int64_t>(
            error ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
      });
}

}  // namespace lockstep::internal::inline groups
