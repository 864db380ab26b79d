#include "lockstep/harness/internal/supervisor/multinode/node_agent.h"

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/supervisor/processes/local_rank_processes.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline multinode {
namespace {

class NodeAgent final : RankProcesses::Events {
 public:
  NodeAgent(NodeLink& link, RankLauncher& launcher)
      : link_(link), launcher_(launcher) {}

  absl::StatusOr<int> Serve() {
    while (true) {
      // Between tests, the first node may run plain ones for as long as it
      // likes.
      const std::optional<Packet> packet =
          processes_ && !rests_ ? link_.Next()
                                : link_.Await(absl::InfiniteDuration());
      if (packet && packet->type == Packet::kDismissal)
        return static_cast<int>(packet->number);
      if (packet) {
        Obey(*packet);
        continue;
      }
      const absl::Duration next = link_.Tend();
      if (link_.HasNext()) continue;
      if (!link_.status().ok()) return link_.status();
      if (processes_ && !rests_)
        processes_->AwaitBeside({link_.socket().get()}, next, *this);
    }
  }

 private:
  void Obey(const Packet& packet) {
    if (packet.type == Packet::kBegin) {
      Begin(packet.rank, /*check=*/packet.number != 0);
    } else if (packet.type == Packet::kEnd) {
      End(packet);
    } else if (packet.type == Packet::kPing) {
      link_.Send(packet);
    } else if (processes_) {
      if (const absl::Status status = PassOn(packet); !status.ok())
        OnLoss(status);
    }
  }

  void Begin(int world_size, bool check) {
    rests_ = true;  // Until the first node has made the test's directory.
    processes_.reset();
    absl::StatusOr<std::unique_ptr<LocalRankProcesses>> processes =
        LocalRankProcesses::Make(launcher_, world_size, check);
    if (!processes.ok()) return OnLoss(processes.status());
    processes_ = *std::move(processes);
  }

  void End(const Packet& request) {
    Packet reply{.type = Packet::kEnd, .ticket = request.ticket};
    if (processes_) {
      processes_->End(/*find_leaks=*/request.number != 0, *this);
      reply.texts = {ToBytes(processes_->pages()())};
    }
    processes_.reset();
    answerers_.clear();
    link_.Send(std::move(reply));
  }

  absl::Status PassOn(const Packet& packet) {
    const auto type = static_cast<MessageType>(packet.kind);
    switch (packet.type) {
      case Packet::kStart: {
        const std::optional<Assignment> assignment =
            ParseAssignment(packet.text(0));
        if (!assignment)
          return absl::DataLossError("an assignment arrived damaged");
        return processes_->Start(
            {.assignment = *assignment,
             .master_port = static_cast<int>(packet.number),
             .variables = std::string(packet.text(1)),
             .spawn = packet.kind != 0});
      }
      case Packet::kSend: {
        const absl::StatusOr<Fd> payload =
            packet.texts.size() > 1 ? MakePayload(packet.text(1)) : Fd();
        if (!payload.ok()) return payload.status();
        return processes_->Send(packet.rank, type, packet.number,
                                packet.text(0), *payload);
      }
      case Packet::kAnswer:
        if (const auto answerer = answerers_.extract(packet.ticket))
          answerer.mapped()(type, packet.number, packet.text(0));
        break;
      case Packet::kSignal:
        if (const auto ranks = FromBytes<std::vector<int>>(packet.text(0)))
          processes_->Signal(*ranks, static_cast<int>(packet.number));
        break;
      case Packet::kRest:
        rests_ = true;
        break;
      case Packet::kRenew:
        rests_ = false;
        return processes_->Renew();
      case Packet::kThreads: {
        const std::vector<ThreadInfo> threads =
            processes_->Threads(packet.rank);
        // The look counts only if the rank has done nothing before it.
        processes_->ReadMessages(packet.rank, *this);
        link_.Send({.type = Packet::kThreads,
                    .ticket = packet.ticket,
                    .texts = {ToBytes(threads)}});
        break;
      }
      default:
        break;
    }
    return absl::OkStatus();
  }

  void OnMessage(int rank, Message message, ReplyFunction answer) override {
    Packet packet{.type = Packet::kMessage,
                  .rank = rank,
                  .kind = message.type,
                  .number = message.number,
                  .time = absl::ToInt64Nanoseconds(message.time),
                  .texts = {ToBytes(message.texts)}};
    if (answer) answerers_[packet.ticket = ++tickets_] = std::move(answer);
    if (!message.fds.empty()) {
      absl::StatusOr<std::string> payload = ReadPayload(message.fds[0]);
      if (!payload.ok()) return OnError(payload.status());
      packet.texts.push_back(*std::move(payload));
    }
    link_.Send(std::move(packet));
  }

  void OnOutput(int rank, std::string_view bytes) override {
    link_.Send(
        {.type = Packet::kOutput, .rank = rank, .texts = {std::string(bytes)}});
  }

  void OnHangUp(int rank) override {
    link_.Send({.type = Packet::kHangUp, .rank = rank});
  }

  void OnEnd(const ChildEnd& end) override {
    Packet packet{.type = Packet::kRankEnd,
                  .rank = end.id,
                  .time = absl::ToInt64Nanoseconds(end.time)};
    if (end.status.ok()) {
      packet.kind = end.status->signal();
      packet.number = end.status->code();
    } else {
      packet.texts.emplace_back(end.status.status().message());
    }
    link_.Send(std::move(packet));
  }

  void OnLeak(Leak leak) override {
    link_.Send({.type = Packet::kLeak,
                .rank = leak.rank.value_or(-1),
                .texts = {std::move(leak.command)}});
  }

  void OnError(const absl::Status& status) override {
    link_.Send(
        {.type = Packet::kError, .texts = {std::string(status.message())}});
  }

  void OnLoss(const absl::Status& status) override {
    link_.Send({.type = Packet::kError,
                .number = 1,
                .texts = {std::string(status.message())}});
  }

  NodeLink& link_;
  RankLauncher& launcher_;
  std::unique_ptr<LocalRankProcesses> processes_;
  std::map<int64_t, ReplyFunction> answerers_;  // By ticket.
  int64_t tickets_ = 0;
  bool rests_ = false;
};

}  // namespace

absl::StatusOr<int> RunNodeAgent(NodeLink& link, RankLauncher& launcher) {
  return NodeAgent(link, launcher).Serve();
}

}  // namespace lockstep::internal::inline multinode
