#include "lockstep/harness/internal/supervisor/multinode/node_agent.h"

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline multinode {
namespace {

class NodeAgent final : RankProcesses::Listener {
 public:
  NodeAgent(NodeLink& link, RankLauncher& launcher)
      : link_(link), launcher_(launcher) {}

  absl::StatusOr<int> Serve() {
    while (true) {
      // While no ranks run, node 0 may run plain tests for as long as it likes,
      // and sends no heartbeats.
      const bool active = processes_ && !suspended_;
      const std::optional<Packet> next =
          active ? link_.Next() : link_.Await(absl::InfiniteDuration());
      if (next) {
        if (const auto* exit = next->As<packet::Exit>()) return exit->status;
        Handle(*next);
        continue;
      }
      const absl::Duration until = link_.KeepAlive();
      if (link_.HasNext()) continue;
      if (!link_.status().ok()) return link_.status();
      if (active) processes_->AwaitBeside({link_.socket().get()}, until, *this);
    }
  }

 private:
  void Handle(const Packet& request) {
    if (const auto* make = request.As<packet::MakeRanks>()) {
      MakeRanks(*make);
    } else if (const auto* end = request.As<packet::EndRequest>()) {
      link_.Send(EndRanks(end->find_leaks), request.ticket);
    } else if (request.As<packet::Ping>() != nullptr) {
      link_.Send(packet::Ping(), request.ticket);
    } else if (processes_) {
      const absl::Status status = ForwardToRanks(request);
      if (!status.ok()) OnEvent(RanksLostEvent(status));
    }
  }

  void MakeRanks(const packet::MakeRanks& request) {
    suspended_ = true;  // Until node 0 has made the test's directory.
    processes_.reset();
    absl::StatusOr<std::unique_ptr<LocalRankProcesses>> processes =
        LocalRankProcesses::Make(launcher_, request.world_size, request.check);
    if (!processes.ok()) return OnEvent(RanksLostEvent(processes.status()));
    processes_ = *std::move(processes);
  }

  packet::EndReply EndRanks(bool find_leaks) {
    packet::EndReply reply;
    if (processes_) {
      processes_->End(find_leaks, *this);
      reply.journal = processes_->journal_reader()();
    }
    processes_.reset();
    open_requests_.clear();
    return reply;
  }

  absl::Status ForwardToRanks(const Packet& request) {
    if (const auto* start = request.As<RankStartRequest>()) {
      return processes_->Start(*start);
    }
    if (const auto* send = request.As<packet::ToRank>()) {
      LOCKSTEP_ASSIGN_OR_RETURN(
          const Fd payload, send->payload ? MakePayload(*send->payload) : Fd());
      return processes_->Send(send->rank, send->message, payload);
    }
    if (request.As<packet::PrepareForCase>() != nullptr) {
      suspended_ = false;
      return processes_->PrepareForCase();
    }
    if (request.As<packet::Suspend>() != nullptr) {
      suspended_ = true;
    } else if (const auto* reply = request.As<packet::ReplyToRank>()) {
      if (const auto open = open_requests_.extract(reply->request_id))
        open.mapped()(reply->message);
    } else if (const auto* signal = request.As<packet::Signal>()) {
      processes_->Signal(signal->ranks, signal->signal);
    } else if (const auto* threads = request.As<packet::ThreadsRequest>()) {
      packet::ThreadsReply seen{processes_->Threads(threads->rank)};
      // Node 0 must first learn of all that the rank did before this sample.
      processes_->ReadMessages(threads->rank, *this);
      link_.Send(std::move(seen), request.ticket);
    }
    return absl::OkStatus();
  }

  void OnMessage(int rank, Received<to_supervisor::Message> received,
                 ReplyFunction reply) override {
    packet::FromRank forwarded{.rank = rank,
                               .time = received.time,
                               .message = std::move(received.message)};
    if (reply) {
      forwarded.request_id = ++last_request_id_;
      open_requests_[last_request_id_] = std::move(reply);
    }
    if (!received.fds.empty()) {
      absl::StatusOr<std::string> payload = ReadPayload(received.fds[0]);
      if (!payload.ok()) return OnEvent(ErrorEvent(payload.status()));
      forwarded.payload = *std::move(payload);
    }
    link_.Send(std::move(forwarded));
  }

  void OnEvent(RankEvent event) override { link_.Send(std::move(event)); }

  NodeLink& link_;
  RankLauncher& launcher_;
  std::unique_ptr<LocalRankProcesses> processes_;
  std::map<int64_t, ReplyFunction> open_requests_;
  int64_t last_request_id_ = 0;
  bool suspended_ = false;
};

}  // namespace

absl::StatusOr<int> RunNodeAgent(NodeLink& link, RankLauncher& launcher) {
  return NodeAgent(link, launcher).Serve();
}

}  // namespace lockstep::internal::inline multinode
