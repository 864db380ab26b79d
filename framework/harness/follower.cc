#include "lockstep/harness/follower.h"

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "lockstep/check/bytes.h"
#include "lockstep/harness/local_crew.h"
#include "lockstep/harness/parcels.h"

namespace lockstep::internal {
namespace {

class Follower final : Crew::Events {
 public:
  Follower(NodeLink& link, Host& host) : link_(link), host_(host) {}

  absl::StatusOr<int> Serve() {
    while (true) {
      // Between tests, the first node may run plain ones for as long as it
      // likes.
      const std::optional<Packet> packet =
          crew_ && !rests_ ? link_.Next()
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
      if (crew_ && !rests_)
        crew_->AwaitBeside({link_.socket().get()}, next, *this);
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
    } else if (crew_) {
      if (const absl::Status status = PassOn(packet); !status.ok())
        OnLoss(status);
    }
  }

  void Begin(int world_size, bool check) {
    rests_ = true;  // Until the first node has made the test's directory.
    crew_.reset();
    absl::StatusOr<std::unique_ptr<LocalCrew>> crew =
        LocalCrew::Make(host_, world_size, check);
    if (!crew.ok()) return OnLoss(crew.status());
    crew_ = *std::move(crew);
  }

  void End(const Packet& request) {
    Packet reply{.type = Packet::kEnd, .ticket = request.ticket};
    if (crew_) {
      crew_->End(/*find_leaks=*/request.number != 0, *this);
      reply.texts = {ToBytes(crew_->pages()())};
    }
    crew_.reset();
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
        return crew_->Start({.assignment = *assignment,
                             .master_port = static_cast<int>(packet.number),
                             .variables = std::string(packet.text(1)),
                             .spawn = packet.kind != 0});
      }
      case Packet::kSend: {
        const absl::StatusOr<Fd> parcel =
            packet.texts.size() > 1 ? MakeParcel(packet.text(1)) : Fd();
        if (!parcel.ok()) return parcel.status();
        return crew_->Send(packet.rank, type, packet.number, packet.text(0),
                           *parcel);
      }
      case Packet::kAnswer:
        if (const auto answerer = answerers_.extract(packet.ticket))
          answerer.mapped()(type, packet.number, packet.text(0));
        break;
      case Packet::kSignal:
        if (const auto ranks = FromBytes<std::vector<int>>(packet.text(0)))
          crew_->Signal(*ranks, static_cast<int>(packet.number));
        break;
      case Packet::kRest:
        rests_ = true;
        break;
      case Packet::kRenew:
        rests_ = false;
        return crew_->Renew();
      case Packet::kThreads: {
        const std::vector<ThreadInfo> threads = crew_->Threads(packet.rank);
        // The look counts only if the rank has done nothing before it.
        crew_->ReadMessages(packet.rank, *this);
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

  void OnMessage(int rank, Message message, Answerer answer) override {
    Packet packet{.type = Packet::kMessage,
                  .rank = rank,
                  .kind = message.type,
                  .number = message.number,
                  .time = absl::ToInt64Nanoseconds(message.time),
                  .texts = {ToBytes(message.texts)}};
    if (answer) answerers_[packet.ticket = ++tickets_] = std::move(answer);
    if (!message.fds.empty()) {
      absl::StatusOr<std::string> parcel = ReadParcel(message.fds[0]);
      if (!parcel.ok()) return OnError(parcel.status());
      packet.texts.push_back(*std::move(parcel));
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
  Host& host_;
  std::unique_ptr<LocalCrew> crew_;
  std::map<int64_t, Answerer> answerers_;  // By ticket.
  int64_t tickets_ = 0;
  bool rests_ = false;
};

}  // namespace

absl::StatusOr<int> Follow(NodeLink& link, Host& host) {
  return Follower(link, host).Serve();
}

}  // namespace lockstep::internal
