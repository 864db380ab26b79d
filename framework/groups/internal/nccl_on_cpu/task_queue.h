// A thread that runs tasks in their order, as a CUDA stream does.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_TASK_QUEUE_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_TASK_QUEUE_H_

#include <functional>
#include <memory>
#include <thread>

namespace lockstep::internal::inline groups {

// It is thread-safe. The thread starts with the first task.
class TaskQueue {
 public:
  TaskQueue();
  TaskQueue(const TaskQueue&) = delete;
  // Does not wait for tasks, as one may wait for a peer that never answers.
  // They still run.
  ~TaskQueue();

  // `task` must not throw.
  void Add(std::function<void()> task);

 private:
  struct State;

  static void Serve(const std::shared_ptr<State>& state);

  const std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_TASK_QUEUE_H_
