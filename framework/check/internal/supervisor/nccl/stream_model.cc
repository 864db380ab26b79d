// Builds the model's graph. hang_search.cc has the methods that search it.

#include "lockstep/check/internal/supervisor/nccl/stream_model.h"

#include <algorithm>
#include <climits>

#include "lockstep/check/scopes.h"

namespace lockstep::internal::inline nccl {
namespace {

bool MayStayUnanswered(const Call& call) {
  return call.timed || Has(call.allowed, Kind::kCollectiveMismatch) ||
         Has(call.allowed, Kind::kUnwaitedWork);
}

// Whether the two calls get other partners if they are made in the other order.
bool ArePairedInOrder(const Call& a, const Call& b) {
  return a.side == b.side && a.peer == b.peer;
}

Reason ReasonToAwaitPartners(const Call& call) {
  return call.needs_peers ? Reason::kPartner : Reason::kBufferedData;
}

// Stands for the thread that waits for replays. No real thread has this id.
constexpr int kDeviceThread = -1;

}  // namespace

StreamModel StreamModel::WithRivalsFirst() const {
  StreamModel copy = *this;
  copy.rivals_go_first_ = true;
  return copy;
}

StreamModel::Channel StreamModel::ChannelOf(int rank, const Call& transfer,
                                            NcclMode mode) {
  const bool sends = transfer.side == Side::kSend;
  return {transfer.group, sends ? rank : transfer.peer,
          sends ? transfer.peer : rank,
          StreamOf(transfer, mode) != kGroupStream,
          transfer.signature.replay_of != 0};
}

StepId StreamModel::AddStep(const OperationPtr& operation,
                            std::vector<Edge> edges, bool open) {
  const StepId step = graph_.Add(std::move(edges), open);
  operations_.emplace(step, operation);
  return step;
}

StepId StreamModel::Arrive(const MatchKey& key, const std::vector<int>& members,
                           const OperationPtr& operation, StepId step) {
  const auto [entry, is_new] = match_by_key_.try_emplace(key);
  if (is_new) {
    entry->second = graph_.Add({}, /*open=*/true);
    open_matches_[entry->second] = {
        key, {members.begin(), members.end()}, operation};
  }
  const StepId id = entry->second;
  Match& match = open_matches_[id];
  graph_.AddEdge(id, {step});
  match.missing.erase(operation->rank);
  // The calls of a batch have one timeout, and mostly one scope.
  if (!operation->calls.empty() && MayStayUnanswered(operation->calls[0]))
    match.may_stay_open = true;
  if (match.missing.empty()) {
    graph_.Close(id);
    open_matches_.erase(id);
    match_by_key_.erase(entry);
  }
  return id;
}

void StreamModel::NoteBatching(const MatchKey& key,
                               const OperationPtr& operation) {
  const auto found = match_by_key_.find(key);
  if (mixed_batching_ || found == match_by_key_.end()) return;
  const OperationPtr& other = open_matches_.at(found->second).first;
  if (other->calls[0].batched == operation->calls[0].batched ||
      Has(other->calls[0].allowed, Kind::kDeadlock)) {
    return;
  }
  mixed_batching_ = {.rule = Rule::kBatchedNeedsBatched,
                     .mode = NcclMode::kLazy,
                     .operations = {other, operation}};
}

void StreamModel::CloseRivals(const Operation& operation,
                              const Stream& stream) {
  for (auto entry = rivals_.begin(); entry != rivals_.end();) {
    auto& [own_stream, rivals] = *entry;
    const bool is_rival = std::get<0>(own_stream) == operation.rank &&
                          std::erase(rivals.yet_to_call, operation.thread) > 0;
    if (own_stream == stream ? is_rival : !rivals.yet_to_call.empty()) {
      ++entry;
      continue;
    }
    for (const Rivals::Queued& each : rivals.queue) graph_.Close(each.start);
    entry = rivals_.erase(entry);
  }
}

std::pair<StepId, StepId> StreamModel::AddToStream(
    const OperationPtr& operation, const Stream& stream, StepId queued) {
  CloseRivals(*operation, stream);
  if (rivals_go_first_ && !operation->rivals.empty())
    rivals_.try_emplace(stream,
                        Rivals{{}, operation->rivals, last_ends_[stream]});
  const auto rivals = rivals_.find(stream);
  const StepId awaited = threads_[{operation->rank, operation->thread}].stream;
  const StepId start =
      AddStep(operation, {{queued}, {awaited, Reason::kAwaited}},
              /*open=*/rivals != rivals_.end());
  const StepId end = AddStep(operation, {{start}});
  if (rivals == rivals_.end()) {
    graph_.AddEdge(start,
                   {std::exchange(last_ends_[stream], end), Reason::kStream});
    return {start, end};
  }

  auto& [queue, yet_to_call, previous_end] = rivals->second;
  size_t place = queue.size();
  while (place > 0 && !ArePairedInOrder(queue[place - 1].operation->calls[0],
                                        operation->calls[0])) {
    --place;
  }
  graph_.AddEdge(start, {place == 0 ? previous_end : queue[place - 1].end,
                         Reason::kStream});
  if (place == queue.size()) {
    last_ends_[stream] = end;
  } else {
    graph_.AddEdge(queue[place].start, {end, Reason::kStream});
  }
  queue.insert(queue.begin() + static_cast<int>(place),
               {operation, start, end});
  if (yet_to_call.empty()) CloseRivals(*operation, stream);
  return {start, end};
}

void StreamModel::Issue(const OperationPtr& operation,
                        const nccl_event::Join& group, bool exempt) {
  const int rank = operation->rank;
  const bool in_order = view_ == View::kIssueOrder;
  const bool has_both_modes = group.mode == NcclMode::kLazyAndEager;
  const NcclMode mode = !has_both_modes        ? group.mode
                        : view_ == View::kLazy ? NcclMode::kLazy
                                               : NcclMode::kEager;
  const int peer = StreamOf(operation->calls[0], mode);
  if (in_order && std::ranges::count(operation->calls, Side::kCollective,
                                     &Call::side) == 0) {
    return;
  }

  // The host comes to the call, makes its connections and then queues it.
  StepId entered = kNoStep;
  StepId queued = kNoStep;
  StepId start = kNoStep;
  StepId end = kNoStep;
  if (!exempt) {
    StepId& host = threads_[{rank, operation->thread}].host;
    entered = AddStep(operation, {{host}});
    host = queued = AddStep(operation, {{entered}});
    std::tie(start, end) =
        AddToStream(operation,
                    in_order ? Stream(rank, 0, operation->thread)
                             : Stream(rank, group.group, peer),
                    queued);
  }

  if (!in_order && mode == NcclMode::kLazy && peer == kGroupStream &&
      initialized_.emplace(rank, group.group).second) {
    graph_.AddEdge(queued,
                   {Arrive({{group.group}}, group.ranks, operation, entered),
                    Reason::kFirstUse});
  }
  for (const Call& call : operation->calls) {
    ends_[{rank, call.serial}] = end;
    const Reason reason = ReasonToAwaitPartners(call);
    if (call.side == Side::kCollective) {
      graph_.AddEdge(end, {Arrive({{group.group}, call.number}, group.ranks,
                                  operation, start),
                           reason});
      continue;
    }
    if (in_order || call.peer == rank) continue;
    const Channel channel = ChannelOf(rank, call, mode);
    const MatchKey key{channel, ++counts_[{rank, channel}]};
    const std::vector<int> pair = {rank, call.peer};
    if (has_both_modes && !exempt) NoteBatching(key, operation);
    if (key.number == 1) {
      graph_.AddEdge(queued, {Arrive({channel}, pair, operation, entered),
                              Reason::kFirstTransfer});
    }
    graph_.AddEdge(end, {Arrive(key, pair, operation, start), reason});
  }
}

void StreamModel::Replay(const OperationPtr& operation,
                         const nccl_event::Join& group) {
  if (view_ == View::kIssueOrder) return;
  const int rank = operation->rank;
  const Call& call = operation->calls[0];
  if (call.peer == rank) return;
  const bool collective = call.side == Side::kCollective;
  const Channel channel = collective
                              ? Channel{.group = group.group, .replayed = true}
                              : ChannelOf(rank, call, group.mode);
  const StepId match =
      Arrive({channel, ++counts_[{rank, channel}]},
             collective ? group.ranks : std::vector{rank, call.peer}, operation,
             AddStep(operation, {}));
  StepId& device = threads_[{rank, kDeviceThread}].stream;
  device = AddStep(operation, {{device}, {match, ReasonToAwaitPartners(call)}});
}

void StreamModel::Await(int rank, const nccl_event::Await& await) {
  const auto end = ends_.find({rank, await.serial});
  if (view_ == View::kIssueOrder || end == ends_.end() ||
      !graph_.IsPending(end->second)) {
    return;
  }
  Thread& thread = threads_[{rank, await.thread}];
  const Edge edge{end->second, Reason::kAwaited};
  thread.stream = graph_.Add({{thread.stream}, edge});
  if (await.blocks_host) thread.host = graph_.Add({{thread.host}, edge});
}

void StreamModel::AwaitAll(int rank, int thread,
                           std::optional<uint64_t> group) {
  if (view_ == View::kIssueOrder) return;
  StepId& host = threads_[{rank, thread}].host;
  std::vector<Edge> edges = {{host}};
  for (auto stream = last_ends_.lower_bound({rank, 0, INT_MIN});
       stream != last_ends_.end() && std::get<0>(stream->first) == rank;
       ++stream) {
    const uint64_t own = std::get<1>(stream->first);
    if (own == group.value_or(own) && !excused_.contains(own))
      edges.push_back({stream->second, Reason::kAwaited});
  }
  host = graph_.Add(std::move(edges));
}

void StreamModel::EnterBarrier(const OperationPtr& barrier,
                               const std::vector<int>& ranks) {
  if (view_ == View::kIssueOrder) return;
  StepId& host = threads_[{barrier->rank, barrier->thread}].host;
  const StepId match = Arrive({.barrier_ranks = ranks}, ranks, barrier,
                              AddStep(barrier, {{host}}));
  host = AddStep(barrier, {{host}, {match, Reason::kBarrier}});
}

void StreamModel::OpenBarriers(const std::vector<int>& ranks) {
  std::erase_if(open_matches_, [&](const auto& entry) {
    const auto& [id, match] = entry;
    if (match.key.barrier_ranks.empty() ||
        std::ranges::count(ranks, match.first->rank) == 0) {
      return false;
    }
    graph_.Close(id);
    match_by_key_.erase(match.key);
    return true;
  });
}

void StreamModel::Withdraw(int rank, int64_t serial) {
  const auto end = ends_.find({rank, serial});
  if (end == ends_.end() || !graph_.IsPending(end->second)) return;
  // Its steps were added one after another. Each now only passes on the order
  // of the host or of the stream.
  const OperationPtr operation = operations_.at(end->second);
  for (StepId step = end->second;
       operations_.contains(step) && operations_.at(step) == operation;
       --step) {
    graph_.RemoveEdgesToMatches(step);
  }
}

void StreamModel::ForgetWaits(int rank) {
  std::erase_if(threads_,
                [&](const auto& entry) { return entry.first.first == rank; });
}

void StreamModel::Advance() {
  graph_.Advance();
  std::erase_if(operations_, [&](const auto& entry) {
    return !graph_.IsPending(entry.first);
  });
  const auto has_happened = [&](const auto& entry) {
    return !graph_.IsPending(entry.second);
  };
  std::erase_if(ends_, has_happened);
  std::erase_if(last_ends_, has_happened);
  std::erase_if(threads_, [&](const auto& entry) {
    return !graph_.IsPending(entry.second.host) &&
           !graph_.IsPending(entry.second.stream);
  });
}

bool StreamModel::HasEnded(const Operation& operation) const {
  return operation.calls.empty() ||
         !ends_.contains({operation.rank, operation.calls[0].serial});
}

}  // namespace lockstep::internal::inline nccl
