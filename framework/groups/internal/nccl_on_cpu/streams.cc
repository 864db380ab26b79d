#include "lockstep/groups/internal/nccl_on_cpu/streams.h"

#include <future>
#include <stdexcept>
#include <utility>

#include "c10/util/ScopeExit.h"
#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/check/internal/rank/call_turn.h"

namespace lockstep::internal::inline groups {

// The works that have not ended. Streams and works can outlive their backend,
// so they share this.
class CpuStreams::PendingWorks {
 public:
  using Work = c10::intrusive_ptr<QueuedWork>;

  void RequireOpen() const {
    TORCH_CHECK_WITH(DistBackendError, !closed_,
                     "this nccl_on_cpu group was shut down or aborted. As on "
                     "NCCL, a wait that times out aborts it too");
  }

  void Add(const Work& work) {
    const std::scoped_lock lock(mutex_);
    RequireOpen();
    works_.insert(work);
  }

  void End(const Work& work, const std::exception_ptr& error) {
    work->End(error);
    const std::scoped_lock lock(mutex_);
    works_.erase(work);
  }

  std::set<Work> All(bool close) {
    const std::scoped_lock lock(mutex_);
    if (close) closed_ = true;
    return works_;
  }

  void Abort() {
    for (const Work& work : All(/*close=*/true)) {
      End(work, std::make_exception_ptr(c10::DistBackendError(
                    {__func__, __FILE__, __LINE__},
                    "the nccl_on_cpu group was aborted")));
    }
  }

 private:
  std::mutex mutex_;
  std::set<Work> works_;
  std::atomic<bool> closed_ = false;
};

CpuStreams::CpuStreams(c10::intrusive_ptr<c10d::Backend> gloo, NcclMode mode)
    : link_(std::make_shared<GlooLink>(std::move(gloo))),
      pending_(std::make_shared<PendingWorks>()),
      mode_(mode) {}

std::vector<Transfer> CpuStreams::FirstTransfersOf(const Job& job) {
  std::vector<Transfer> first;
  int sends_to_itself = 0;
  for (const Transfer& each : job.transfers) {
    if (each.peer == gloo().getRank()) sends_to_itself += each.sends ? 1 : -1;
  }
  TORCH_CHECK_WITH(
      DistBackendError, sends_to_itself == 0,
      "on NCCL, a rank's send to itself and its receive must be in "
      "one batch");
  {
    const std::scoped_lock lock(mutex_);
    for (Transfer each : job.transfers) {
      // An eager group would connect only once for both kinds of transfer.
      if (mode_ != NcclMode::kLazy) each.communicator = 0;
      if (each.peer != gloo().getRank() &&
          connections_.emplace(each.peer, each.sends, each.communicator)
              .second) {
        first.push_back(each);
      }
    }
  }
  return first;
}

CpuStreams::WorkPtr CpuStreams::Submit(Job job, int stream, c10d::OpType type,
                                       Tensors outputs) {
  pending_->RequireOpen();
  const std::vector<Transfer> first = FirstTransfersOf(job);
  // The job takes its place on the stream before the host blocks to connect, so
  // that no other thread's call can come in between.
  std::promise<void> connection;
  const bool async = job.async;
  auto work = c10::make_intrusive<QueuedWork>(
      type, std::move(outputs), [pending = std::weak_ptr(pending_)] {
        if (const auto alive = pending.lock()) alive->Abort();
      });
  pending_->Add(work);
  auto task = [job = std::move(job), work, link = link_, pending = pending_,
               connected = connection.get_future().share()] {
    connected.wait();
    if (work->isCompleted()) return;  // It was aborted.
    const std::shared_ptr<void> ends_work(
        nullptr,
        [pending, work](void* /*null*/) { pending->End(work, nullptr); });
    try {
      link->Run(
          job.transfers,
          [&] {
            for (const Collective& collective : job.collectives)
              collective(*link);
          },
          ends_work);
    } catch (...) {
      pending->End(work, std::current_exception());
    }
    // Without a send, the work ends before a wait for it returns.
    if (ends_work.use_count() > 1) work->LeaveStream();
  };
  {
    const std::scoped_lock lock(mutex_);
    streams_[stream].Add(std::move(task));
  }
  CallTurn::End();
  // A catch block would hide where the exception was thrown.
  auto on_throw = c10::make_scope_exit([&] {
    pending_->End(work, std::make_exception_ptr(
                            std::runtime_error("it could not connect")));
  });
  link_->Connect(first);
  on_throw.release();
  connection.set_value();
  if (async) return work;
  work->wait(kNoTimeout);
  return nullptr;
}

CpuStreams::WorkPtr CpuStreams::AddCollective(c10d::OpType type,
                                              Tensors outputs, bool async,
                                              Collective run) {
  if (!batch_) {
    return Submit({.collectives = {std::move(run)}, .async = async},
                  kGroupStream, type, std::move(outputs));
  }
  batch_->collectives.push_back(std::move(run));
  batch_->async = async;
  if (!async) return nullptr;
  // As on NCCL, a wait for this work does not wait for the call.
  auto work = c10::make_intrusive<QueuedWork>(type, std::move(outputs), [] {});
  work->End(nullptr);
  return work;
}

CpuStreams::WorkPtr CpuStreams::AddTransfer(const at::Tensor& tensor, int peer,
                                            bool sends) {
  Transfer transfer{RawMemory(tensor), peer, sends,
                    batch_ && mode_ != NcclMode::kEager ? 1 : 0};
  if (!batch_) {
    return Submit({.transfers = {std::move(transfer)}},
                  mode_ == NcclMode::kEager ? kGroupStream : peer,
                  sends ? c10d::OpType::SEND : c10d::OpType::RECV, {tensor});
  }
  batch_->transfers.push_back(std::move(transfer));
  batch_->async = true;
  return nullptr;
}

void CpuStreams::StartBatch() {
  TORCH_CHECK(!batch_, "startCoalescing() was called in a batch of its group");
  batch_.emplace();
}

CpuStreams::WorkPtr CpuStreams::EndBatch() {
  TORCH_CHECK_WITH(DistBackendError, batch_,
                   "endCoalescing() was called without startCoalescing()");
  Job job = *std::exchange(batch_, std::nullopt);
  if (job.transfers.empty() && job.collectives.empty()) return nullptr;
  return Submit(std::move(job), kGroupStream, c10d::OpType::COALESCED, {});
}

void CpuStreams::AwaitAll() {
  for (const auto& work : pending_->All(/*close=*/false)) work->AwaitEnd();
}

void CpuStreams::Shutdown() {
  for (const auto& work : pending_->All(/*close=*/true)) work->AwaitEnd();
}

void CpuStreams::Abort() { pending_->Abort(); }

}  // namespace lockstep::internal::inline groups
