#include "lockstep/harness/internal/supervisor/multinode/cluster_rank_processes.h"

#include <algorithm>
#include <climits>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/supervisor/multinode/replay_checker.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline multinode {
namespace {

// A node that floods us gets so many before the others get their turn.
constexpr int kPacketsPerTurn = 4096;
// A node that takes longer over a look at a rank's threads is busy.
constexpr absl::Duration kLookTime = absl::Milliseconds(200);
// A node sends no heartbeat while it kills ranks and removes their files.
constexpr absl::Duration kEndingTime = absl::Seconds(30);

// Gives the late checker what ranks relay, and passes on all else.
class Checking final : public RankProcesses::Events {
 public:
  Checking(ReplayChecker* checker, Events& next)
      : checker_(checker), next_(next) {}

  void OnMessage(int rank, Message message, ReplyFunction answer) override {
    if (message.type != kRecorderEvent || checker_ == nullptr)
      return next_.OnMessage(rank, std::move(message), std::move(answer));
    const absl::StatusOr<std::vector<Problem>> problems =
        checker_->Take(rank, message.text(0));
    if (!problems.ok()) return OnError(problems.status());
    for (const Problem& problem : *problems) {
      next_.OnMessage(
          rank,
          {.type = kProblem, .time = message.time, .texts = {ToBytes(problem)}},
          nullptr);
    }
  }
  void OnOutput(int rank, std::string_view bytes) override {
    next_.OnOutput(rank, bytes);
  }
  void OnHangUp(int rank) override { next_.OnHangUp(rank); }
  void OnEnd(const ChildEnd& end) override { next_.OnEnd(end); }
  void OnLeak(Leak leak) override { next_.OnLeak(std::move(leak)); }
  void OnError(const absl::Status& status) override { next_.OnError(status); }
  void OnLoss(const absl::Status& status) override { next_.OnLoss(status); }

 private:
  ReplayChecker* const checker_;
  Events& next_;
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
      link.ExpectNews();
      link.Send({.type = Packet::kBegin,
                 .rank = world_size,
                 .number = checker_ ? 1 : 0});
    }
  }

  ClusterRankProcesses(const ClusterRankProcesses&) = delete;
  ~ClusterRankProcesses() override {
    if (!ended_) {
      for (auto& [node, link] : nodes_.links) {
        link.ExpectNews(kEndingTime);
        link.AwaitReply(link.Ask({.type = Packet::kEnd}));
        while (link.Next()) {
        }
      }
    }
    local_.reset();
    if (!common_dir_.empty()) RemoveTree(common_dir_);
  }

  absl::Status Start(RankStartRequest order) override {
    Assignment& assignment = order.assignment;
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
    if (node == 0) return local_->Start(std::move(order));
    nodes_.links.at(node).Send(
        {.type = Packet::kStart,
         .kind = order.spawn ? 1 : 0,
         .number = order.master_port,
         .texts = {AssignmentBytes(assignment), order.variables}});
    return absl::OkStatus();
  }

  absl::Status Send(int rank, MessageType type, int64_t number,
                    std::string_view text, const Fd& payload) override {
    if (node_of_[rank] == 0)
      return local_->Send(rank, type, number, text, payload);
    Packet packet{.type = Packet::kSend,
                  .rank = rank,
                  .kind = type,
                  .number = number,
                  .texts = {std::string(text)}};
    if (payload.valid()) {
      absl::StatusOr<std::string> bytes = ReadPayload(payload);
      if (!bytes.ok()) return bytes.status();
      packet.texts.push_back(*std::move(bytes));
    }
    nodes_.links.at(node_of_[rank]).Send(std::move(packet));
    return absl::OkStatus();
  }

  void Signal(absl::Span<const int> ranks, int signal) override {
    std::map<int, std::vector<int>> by_node;
    for (const int rank : ranks) by_node[node_of_[rank]].push_back(rank);
    for (const auto& [node, own] : by_node) {
      if (node == 0) {
        local_->Signal(own, signal);
      } else {
        nodes_.links.at(node).Send({.type = Packet::kSignal,
                                    .number = signal,
                                    .texts = {ToBytes(own)}});
      }
    }
  }

  void Await(absl::Duration until, Events& events) override {
    Checking checking(checker_.get(), events);
    std::vector<int> sockets;
    for (auto& [node, link] : nodes_.links) {
      sockets.push_back(link.socket().get());
      if (link.HasNext()) until = absl::ZeroDuration();
    }
    local_->AwaitBeside(sockets, std::min(until, next_tending_), checking);
    next_tending_ = absl::InfiniteDuration();
    for (auto& [node, link] : nodes_.links) {
      Deliver(node, kPacketsPerTurn, checking);
      if (link.status().ok())
        next_tending_ = std::min(next_tending_, link.Tend());
    }
    if (const absl::Status health = nodes_.Health(); !health.ok())
      events.OnLoss(health);
  }

  std::vector<ThreadInfo> Threads(int rank) override {
    if (node_of_[rank] == 0) return local_->Threads(rank);
    NodeLink& link = nodes_.links.at(node_of_[rank]);
    // Each of its ranks would cost us the whole time.
    if (Uptime() < busy_until_[node_of_[rank]]) return {};
    const std::optional<Packet> reply =
        link.AwaitReply(link.Ask({.type = Packet::kThreads, .rank = rank}),
                        Uptime() + kLookTime);
    if (!reply) busy_until_[node_of_[rank]] = Uptime() + 5 * kLookTime;
    // The caller does not know yet what the rank did before the look.
    if (!reply ||
        std::ranges::any_of(link.put_off(), [&](const Packet& packet) {
          return packet.type == Packet::kMessage && packet.rank == rank;
        })) {
      return {};
    }
    return FromBytes<std::vector<ThreadInfo>>(reply->text(0))
        .value_or(std::vector<ThreadInfo>());
  }

  void Rest() override {
    for (auto& [node, link] : nodes_.links) link.Send({.type = Packet::kRest});
  }

  absl::Status Renew() override {
    absl::Status status =
        common_dir_.empty() ? local_->Renew() : RenewSharedDir(common_dir_);
    for (auto& [node, link] : nodes_.links) {
      link.ExpectNews();
      link.Send({.type = Packet::kRenew});
    }
    return status;
  }

  void End(bool find_leaks, Events& events) override {
    ended_ = true;
    Checking checking(checker_.get(), events);
    std::map<int, int64_t> tickets;
    for (auto& [node, link] : nodes_.links)
      tickets[node] =
          link.Ask({.type = Packet::kEnd, .number = find_leaks ? 1 : 0});
    local_->End(find_leaks, checking);
    for (auto& [node, link] : nodes_.links) {
      link.ExpectNews(kEndingTime);
      const std::optional<Packet> reply = link.AwaitReply(tickets[node]);
      Deliver(node, INT_MAX, checking);
      if (reply) TakePages(node, reply->text(0));
    }
    if (const absl::Status health = nodes_.Health(); !health.ok())
      events.OnLoss(health);
  }

  const SharedCallTable* table() const override {
    return checker_ ? &checker_->table() : nullptr;
  }

  PageReader pages() const override {
    return [local = local_->pages(), remote = pages_] {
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

  void Deliver(int node, int most, Events& events) {
    NodeLink& link = nodes_.links.at(node);
    for (int i = 0; i < most; ++i) {
      const std::optional<Packet> packet = link.Next();
      if (!packet) return;
      const int rank = packet->rank;
      const bool its_own =
          rank >= 0 && rank < world_size_ && node_of_[rank] == node;
      const std::string name = NodeName(nodes_.facts[node]);
      if (packet->type == Packet::kError) {
        const absl::Status error = absl::UnavailableError(
            absl::StrCat("on ", name, ", ", packet->text(0)));
        packet->number != 0 ? events.OnLoss(error) : events.OnError(error);
      } else if (packet->type == Packet::kLeak) {
        events.OnLeak(
            {.rank = its_own ? std::optional(rank) : std::nullopt,
             .command = absl::StrCat("on ", name, ", ", packet->text(0))});
      } else if (its_own) {
        DeliverForRank(*packet, link, events);
      }
    }
  }

  static void DeliverForRank(const Packet& packet, NodeLink& link,
                             Events& events) {
    if (packet.type == Packet::kMessage) DeliverMessage(packet, link, events);
    if (packet.type == Packet::kOutput)
      events.OnOutput(packet.rank, packet.text(0));
    if (packet.type == Packet::kHangUp) events.OnHangUp(packet.rank);
    if (packet.type != Packet::kRankEnd) return;
    ChildEnd end{
        .id = packet.rank,
        .status = packet.kind != 0
                      ? ExitStatus::Killed(packet.kind)
                      : ExitStatus::Exited(static_cast<int>(packet.number)),
        .time = link.OwnTime(packet.time)};
    if (!packet.texts.empty())
      end.status = absl::UnavailableError(packet.text(0));
    events.OnEnd(end);
  }

  static void DeliverMessage(const Packet& packet, NodeLink& link,
                             Events& events) {
    Message message{.type = packet.kind,
                    .number = packet.number,
                    .time = link.OwnTime(packet.time),
                    .texts = FromBytes<std::vector<std::string>>(packet.text(0))
                                 .value_or(std::vector<std::string>())};
    if (packet.texts.size() > 1) {
      absl::StatusOr<Fd> payload = MakePayload(packet.text(1));
      if (!payload.ok()) return events.OnError(payload.status());
      message.fds.push_back(*std::move(payload));
    }
    ReplyFunction answer;
    if (packet.ticket != 0) {
      answer = [&link, ticket = packet.ticket](MessageType type, int64_t number,
                                               std::string_view text) {
        link.Send({.type = Packet::kAnswer,
                   .kind = type,
                   .number = number,
                   .ticket = ticket,
                   .texts = {std::string(text)}});
      };
    }
    events.OnMessage(packet.rank, std::move(message), std::move(answer));
  }

  void TakePages(int node, std::string_view bytes) {
    auto pages = FromBytes<std::vector<Journal::Page>>(bytes);
    if (!pages || std::ssize(*pages) != world_size_) return;
    for (int rank = 0; rank < world_size_; ++rank) {
      if (node_of_[rank] != node) continue;
      for (JournalEntry& entry :
           (pages_[rank] = std::move((*pages)[rank])).entries)
        entry.nanoseconds = absl::ToInt64Nanoseconds(
            nodes_.links.at(node).OwnTime(entry.nanoseconds));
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
  absl::Duration next_tending_;
  bool ended_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RankProcesses>> MakeClusterRankProcesses(
    RankLauncher& launcher, Nodes& nodes, int world_size, bool check) {
  if (const absl::Status health = nodes.Health(); !health.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the test was not started, as ", health.message()));
  }
  absl::StatusOr<std::unique_ptr<LocalRankProcesses>> local =
      LocalRankProcesses::Make(launcher, world_size, check);
  if (!local.ok()) return local.status();
  absl::StatusOr<std::unique_ptr<ReplayChecker>> checker = nullptr;
  if (check) checker = ReplayChecker::Make(world_size);
  if (!checker.ok()) return checker.status();
  std::unique_ptr<RankProcesses> processes =
      std::make_unique<ClusterRankProcesses>(
          nodes, world_size, *std::move(local), *std::move(checker));
  if (absl::Status status = processes->Renew(); !status.ok()) return status;
  return processes;
}

}  // namespace lockstep::internal::inline multinode
