#include "lockstep/harness/internal/supervisor/multinode/cluster_rank_processes.h"

#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/supervisor/multinode/replay_checker.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline multinode {
namespace {

// We read this many packets from one node before the others get their turn.
constexpr int kPacketsPerTurn = 4096;
// A node that takes longer than this to list a rank's threads counts as busy.
constexpr absl::Duration kThreadsTimeout = absl::Milliseconds(200);
// A node sends no heartbeat while it kills ranks and removes their files.
constexpr absl::Duration kCleanUpTime = absl::Seconds(30);

// Gives each RecorderEvent to the ReplayChecker, and forwards the resulting
// findings in its place. Everything else is forwarded unchanged.
class ReplayingListener final : public RankProcesses::Listener {
 public:
  ReplayingListener(ReplayChecker* checker, Listener& next)
      : checker_(checker), next_(next) {}

  void OnMessage(int rank, Received<to_supervisor::Message> received,
                 ReplyFunction reply) override {
    auto* const event = std::get_if<RecorderEvent>(&received.message);
    if (event == nullptr || checker_ == nullptr) {
      return next_.OnMessage(rank, std::move(received), std::move(reply));
    }
    const absl::StatusOr<std::vector<Finding>> findings =
        checker_->Replay(rank, std::move(*event));
    if (!findings.ok()) return OnEvent(ErrorEvent(findings.status()));
    for (const Finding& finding : *findings) {
      next_.OnMessage(rank, {.message = finding, .time = received.time},
                      nullptr);
    }
  }

  void OnEvent(RankEvent event) override { next_.OnEvent(std::move(event)); }

 private:
  ReplayChecker* const checker_;
  Listener& next_;
};

class ClusterRankProcesses final : public RankProcesses {
 public:
  ClusterRankProcesses(Nodes& nodes, int world_size,
                       std::unique_ptr<LocalRankProcesses> local,
                       std::unique_ptr<ReplayChecker> checker)
      : nodes_(nodes),
        world_size_(world_size),
        number_(++nodes.rank_sets),
        local_(std::move(local)),
        checker_(std::move(checker)),
        common_dir_(nodes.shared_dir
                        ? nodes.shared_dir->path() / absl::StrCat(number_)
                        : "") {
    for (int node = 0; node < nodes.place.world_size; ++node)
      node_of_.insert(node_of_.end(), ShareOfNode(node).ranks, node);
    for (auto& [node, link] : nodes.links) {
      link.ResetSilenceTimer();
      link.Send(packet::MakeRanks{world_size, checker_ != nullptr});
    }
  }

  ClusterRankProcesses(const ClusterRankProcesses&) = delete;
  ~ClusterRankProcesses() override {
    if (!ended_) {
      for (auto& [node, link] : nodes_.links) {
        link.ResetSilenceTimer(kCleanUpTime);
        link.AwaitReply(link.Ask(packet::EndRequest()));
        while (link.Next()) {
        }
      }
    }
    local_.reset();
    if (!common_dir_.empty()) RemoveTree(common_dir_);
  }

  absl::Status Start(RankStartRequest request) override {
    Assignment& assignment = request.assignment;
    const int node = node_of_.at(assignment.rank);
    const Cluster& place = nodes_.place;
    assignment.common_dir = common_dir_;
    assignment.placement = {
        .node = node,
        .nodes = std::min(place.world_size, world_size_),
        .local_rank = assignment.rank - ShareOfNode(node).first_rank,
        .local_size = ShareOfNode(node).ranks,
        .address = nodes_.facts[node].address,
        .master = place.master_address,
        .store_port = common_dir_.empty() ? place.master_port : 0,
        .store_prefix = absl::StrCat("lockstep/", nodes_.facts[0].token, "/",
                                     number_, "/")};
    if (node == 0) return local_->Start(std::move(request));
    // Only a rank on node 0 can run under a debugger.
    request.run_under.clear();
    request.on_the_terminal = false;
    nodes_.links.at(node).Send(std::move(request));
    return absl::OkStatus();
  }

  absl::Status Send(int rank, const to_rank::Message& message,
                    const Fd& payload) override {
    if (node_of_[rank] == 0) return local_->Send(rank, message, payload);
    packet::ToRank forwarded{.rank = rank, .message = message};
    if (payload.valid()) {
      LOCKSTEP_ASSIGN_OR_RETURN(forwarded.payload, ReadPayload(payload));
    }
    nodes_.links.at(node_of_[rank]).Send(std::move(forwarded));
    return absl::OkStatus();
  }

  void Signal(absl::Span<const int> ranks, int signal) override {
    std::map<int, std::vector<int>> by_node;
    for (const int rank : ranks) by_node[node_of_[rank]].push_back(rank);
    for (const auto& [node, own] : by_node) {
      if (node == 0) {
        local_->Signal(own, signal);
      } else {
        nodes_.links.at(node).Send(packet::Signal{own, signal});
      }
    }
  }

  void Await(absl::Duration until, Listener& listener) override {
    ReplayingListener replaying(checker_.get(), listener);
    std::vector<int> sockets;
    for (auto& [node, link] : nodes_.links) {
      sockets.push_back(link.socket().get());
      if (link.HasNext()) until = absl::ZeroDuration();
    }
    local_->AwaitBeside(sockets, std::min(until, next_keep_alive_), replaying);
    next_keep_alive_ = absl::InfiniteDuration();
    for (auto& [node, link] : nodes_.links) {
      Deliver(node, kPacketsPerTurn, replaying);
      if (link.status().ok())
        next_keep_alive_ = std::min(next_keep_alive_, link.KeepAlive());
    }
    if (const absl::Status health = nodes_.Health(); !health.ok())
      listener.OnEvent(RanksLostEvent(health));
  }

  std::vector<ThreadInfo> Threads(int rank) override {
    if (node_of_[rank] == 0) return local_->Threads(rank);
    NodeLink& link = nodes_.links.at(node_of_[rank]);
    // Otherwise each rank of a busy node would cost us the whole timeout.
    if (Uptime() < busy_until_[node_of_[rank]]) return {};
    const std::optional<Packet> reply = link.AwaitReply(
        link.Ask(packet::ThreadsRequest{rank}), Uptime() + kThreadsTimeout);
    if (!reply) busy_until_[node_of_[rank]] = Uptime() + 5 * kThreadsTimeout;
    const auto* seen = reply ? reply->As<packet::ThreadsReply>() : nullptr;
    // The sample would mislead a caller who has yet to get the rank's messages.
    const bool has_news =
        std::ranges::any_of(link.deferred(), [&](const Packet& deferred) {
          const auto* message = deferred.As<packet::FromRank>();
          return message != nullptr && message->rank == rank;
        });
    if (seen == nullptr || has_news) return {};
    return seen->threads;
  }

  void Suspend() override {
    for (auto& [node, link] : nodes_.links) link.Send(packet::Suspend());
  }

  absl::Status PrepareForCase() override {
    absl::Status status = common_dir_.empty() ? local_->PrepareForCase()
                                              : RenewSharedDir(common_dir_);
    for (auto& [node, link] : nodes_.links) {
      link.ResetSilenceTimer();
      link.Send(packet::PrepareForCase());
    }
    return status;
  }

  void End(bool find_leaks, Listener& listener) override {
    ended_ = true;
    ReplayingListener replaying(checker_.get(), listener);
    std::map<int, int64_t> tickets;
    for (auto& [node, link] : nodes_.links)
      tickets[node] = link.Ask(packet::EndRequest{find_leaks});
    local_->End(find_leaks, replaying);
    for (auto& [node, link] : nodes_.links) {
      link.ResetSilenceTimer(kCleanUpTime);
      const std::optional<Packet> reply = link.AwaitReply(tickets[node]);
      Deliver(node, INT_MAX, replaying);
      if (const auto* ended = reply ? reply->As<packet::EndReply>() : nullptr)
        AddJournal(node, ended->journal);
    }
    if (const absl::Status health = nodes_.Health(); !health.ok())
      listener.OnEvent(RanksLostEvent(health));
  }

  const SharedCallTable* table() const override {
    return checker_ ? &checker_->table() : nullptr;
  }

  JournalReader journal_reader() const override {
    return [local = local_->journal_reader(), remote = pages_] {
      std::vector<Journal::Page> pages = local();
      for (const auto& [rank, page] : remote) pages[rank] = page;
      return pages;
    };
  }

  std::string PlacementText() const override {
    std::map<int, std::vector<int>> by_node;
    for (int rank = 0; rank < world_size_; ++rank)
      by_node[node_of_[rank]].push_back(rank);
    return absl::StrJoin(by_node, ", ",
                         [&](std::string* out, const auto& entry) {
                           absl::StrAppend(out, NameRanks(entry.second), " on ",
                                           NodeName(nodes_.facts[entry.first]));
                         });
  }

 private:
  Share ShareOfNode(int node) const {
    return ShareOf(node, nodes_.place.world_size, world_size_);
  }

  bool IsOnNode(int rank, int node) const {
    return rank >= 0 && rank < world_size_ && node_of_[rank] == node;
  }

  // Delivers up to `most` packets. A node may speak only of its own ranks.
  void Deliver(int node, int most, Listener& listener) {
    NodeLink& link = nodes_.links.at(node);
    for (int i = 0; i < most; ++i) {
      std::optional<Packet> next = link.Next();
      if (!next) return;
      if (auto* event = std::get_if<RankEvent>(&next->body)) {
        if (AdoptEvent(node, *event)) listener.OnEvent(std::move(*event));
      } else if (auto* message = std::get_if<packet::FromRank>(&next->body)) {
        if (IsOnNode(message->rank, node))
          DeliverMessage(std::move(*message), link, listener);
      }
    }
  }

  // Moves the event to our clock, and names the node in its text. Returns false
  // if it is about a rank of another node.
  bool AdoptEvent(int node, RankEvent& event) const {
    const auto name_node = [&](std::string& text) {
      text = absl::StrCat("on ", NodeName(nodes_.facts[node]), ", ", text);
      return true;
    };
    return std::visit(
        absl::Overload{
            [&](rank_event::Output& output) {
              return IsOnNode(output.rank, node);
            },
            [&](rank_event::HungUp& hung_up) {
              return IsOnNode(hung_up.rank, node);
            },
            [&](rank_event::Error& error) { return name_node(error.message); },
            [&](ChildEnd& end) {
              end.time = nodes_.links.at(node).ToOwnTime(end.time);
              return IsOnNode(end.id, node);
            },
            [&](Leak& leak) {
              if (leak.rank && !IsOnNode(*leak.rank, node)) leak.rank.reset();
              return name_node(leak.command);
            }},
        event);
  }

  static void DeliverMessage(packet::FromRank from, NodeLink& link,
                             Listener& listener) {
    Received<to_supervisor::Message> received{
        .message = std::move(from.message), .time = link.ToOwnTime(from.time)};
    if (from.payload) {
      absl::StatusOr<Fd> payload = MakePayload(*from.payload);
      if (!payload.ok()) return listener.OnEvent(ErrorEvent(payload.status()));
      received.fds.push_back(*std::move(payload));
    }
    ReplyFunction reply;
    if (from.request_id) {
      reply = [&link, id = *from.request_id](const to_rank::Message& message) {
        link.Send(packet::ReplyToRank{id, message});
      };
    }
    listener.OnMessage(from.rank, std::move(received), std::move(reply));
  }

  void AddJournal(int node, const std::vector<Journal::Page>& pages) {
    if (std::ssize(pages) != world_size_) return;
    for (int rank = 0; rank < world_size_; ++rank) {
      if (node_of_[rank] != node) continue;
      pages_[rank] = pages[rank];
      for (JournalEntry& entry : pages_[rank].entries) {
        entry.nanoseconds =
            absl::ToInt64Nanoseconds(nodes_.links.at(node).ToOwnTime(
                absl::Nanoseconds(entry.nanoseconds)));
      }
    }
  }

  Nodes& nodes_;
  const int world_size_;
  const int number_;
  std::unique_ptr<LocalRankProcesses> local_;
  const std::unique_ptr<ReplayChecker> checker_;
  const std::filesystem::path common_dir_;  // Empty unless the nodes share one.
  std::vector<int> node_of_;                // By rank.
  std::map<int, absl::Duration> busy_until_;  // By node.
  std::map<int, Journal::Page> pages_;        // Of the other nodes' ranks.
  absl::Duration next_keep_alive_;
  bool ended_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RankProcesses>> MakeClusterRankProcesses(
    RankLauncher& launcher, Nodes& nodes, int world_size, bool check) {
  if (const absl::Status health = nodes.Health(); !health.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the test was not started, as ", health.message()));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(
      std::unique_ptr<LocalRankProcesses> local,
      LocalRankProcesses::Make(launcher, world_size, check));
  absl::StatusOr<std::unique_ptr<ReplayChecker>> checker = nullptr;
  if (check) checker = ReplayChecker::Make(world_size);
  if (!checker.ok()) return checker.status();
  std::unique_ptr<RankProcesses> processes =
      std::make_unique<ClusterRankProcesses>(
          nodes, world_size, std::move(local), *std::move(checker));
  LOCKSTEP_RETURN_IF_ERROR(processes->PrepareForCase());
  return processes;
}

}  // namespace lockstep::internal::inline multinode
