#include "lockstep/groups/internal/nccl_on_cpu/task_queue.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "lockstep/check/internal/rank/thread_roles.h"

namespace lockstep::internal::inline groups {

struct TaskQueue::State {
  std::mutex mutex;
  std::condition_variable changed;
  // The running task keeps an empty place at the front.
  std::deque<std::function<void()>> tasks;
  bool closed = false;
};

TaskQueue::TaskQueue() : state_(std::make_shared<State>()) {}

TaskQueue::~TaskQueue() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(state_->mutex);
  state_->closed = true;
  const bool idle = state_->tasks.empty();
  lock.unlock();
  state_->changed.notify_one();
  idle ? thread_.join() : thread_.detach();
}

void TaskQueue::Add(std::function<void()> task) {
  {
    const std::scoped_lock lock(state_->mutex);
    if (!thread_.joinable()) thread_ = std::thread(Serve, state_);
    state_->tasks.push_back(std::move(task));
  }
  state_->changed.notify_one();
}

void TaskQueue::Serve(const std::shared_ptr<State>& state) {
  const ScopedThreadRole role(ThreadRole::kBackend);
  std::unique_lock lock(state->mutex);
  while (true) {
    state->changed.wait(lock,
                        [&] { return state->closed || !state->tasks.empty(); });
    if (state->tasks.empty()) return;
    std::function<void()> task = std::exchange(state->tasks.front(), nullptr);
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    state->tasks.pop_front();
  }
}

}  // namespace lockstep::internal::inline groups
