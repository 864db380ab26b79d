// The methods of StreamModel that find a hang in its graph, and name its rule.

#include <algorithm>
#include <iterator>

#include "lockstep/check/internal/supervisor/nccl/stream_model.h"

namespace lockstep::internal::inline nccl {
namespace {

bool Uses(const std::vector<Edge>& path, Reason reason) {
  return std::ranges::count(path, reason, &Edge::reason) > 0;
}

bool IsCollective(const OperationPtr& operation) {
  return std::ranges::count(operation->calls, Side::kCollective, &Call::side) >
         0;
}

// Whether all are unbatched sends and receives between the same two ranks,
// which share a stream in every mode.
bool AreOfOnePair(const std::vector<OperationPtr>& operations) {
  std::set<int> ranks;
  for (const OperationPtr& operation : operations) {
    for (const Call& call : operation->calls) {
      if (StreamOf(call, NcclMode::kLazy) == kGroupStream) return false;
      ranks.insert({call.rank, call.peer});
    }
  }
  return ranks.size() == 2;
}

// Whether two of them are from threads that could have come in the other order.
bool HasRivals(const std::vector<OperationPtr>& operations) {
  return std::ranges::any_of(operations, [&](const OperationPtr& first) {
    return std::ranges::any_of(operations, [&](const OperationPtr& second) {
      return second->rank == first->rank &&
             std::ranges::count(first->rivals, second->thread) > 0;
    });
  });
}

Rule RuleOfCycle(const std::vector<Edge>& cycle,
                 const std::vector<OperationPtr>& operations) {
  if (Uses(cycle, Reason::kStream) && HasRivals(operations))
    return Rule::kUnorderedThreads;
  if (Uses(cycle, Reason::kFirstTransfer))
    return Rule::kFirstTransferBlocksHost;
  if (Uses(cycle, Reason::kFirstUse)) return Rule::kFirstUseNeedsAll;
  if (std::ranges::all_of(operations, IsCollective))
    return Rule::kCollectiveOrder;
  if (Uses(cycle, Reason::kStream) && !AreOfOnePair(operations))
    return Rule::kGroupSharesStream;
  if (Uses(cycle, Reason::kBufferedData) &&
      std::ranges::none_of(operations, IsCollective)) {
    return Rule::kSendMayBlock;
  }
  return Uses(cycle, Reason::kStream) ? Rule::kReceiveBlocksStream
                                      : Rule::kWaitOrdersLaterCalls;
}

}  // namespace

// A call that a rank has yet to make will come after all that is on its stream
// now, and after all that its thread has done so far.
std::vector<Edge> StreamModel::EdgesToFutureCalls(
    const Match& match, const std::vector<FutureCalls>& future) const {
  std::vector<Edge> edges;
  const Channel& channel = match.key.channel;
  if (MayStayOpen(match) || channel.replayed) return edges;
  const bool of_hosts = match.key.number == 0;
  for (const int rank : match.missing) {
    if (future[rank].none) continue;
    const auto last =
        last_ends_.find({rank, channel.group,
                         channel.of_pair ? match.first->rank : kGroupStream});
    if (!of_hosts && last != last_ends_.end())
      edges.push_back({last->second, Reason::kStream});
    if (!future[rank].thread) continue;
    const auto thread = threads_.find({rank, *future[rank].thread});
    if (thread == threads_.end()) continue;
    edges.push_back({thread->second.host});
    if (!of_hosts) edges.push_back({thread->second.stream, Reason::kAwaited});
  }
  return edges;
}

// Returns an open match of the missing rank that would fit if both calls were
// batched, or neither.
const StreamModel::Match* StreamModel::CounterpartOf(const Match& match) const {
  Channel other = match.key.channel;
  if (other.sender == kAnyRank) return nullptr;
  other.of_pair = !other.of_pair;
  const auto found = match_by_key_.lower_bound({other});
  if (found == match_by_key_.end() || found->first.channel != other)
    return nullptr;
  const Match& counterpart = open_matches_.at(found->second);
  return counterpart.missing != match.missing ? &counterpart : nullptr;
}

Hang StreamModel::Explain(const std::vector<Edge>& path, bool is_cycle,
                          const std::vector<FutureCalls>& future) const {
  Hang hang{.certain = view_ != View::kIssueOrder &&
                       !Uses(path, Reason::kBufferedData)};
  const auto add = [&](const OperationPtr& operation) {
    if (std::ranges::count(hang.operations, operation) == 0)
      hang.operations.push_back(operation);
  };
  // The operations on both sides of each match are shown. Those that only lie
  // between them on a stream would add nothing.
  const Match* counterpart = nullptr;
  for (size_t i = is_cycle ? 0 : path.size() - 1; i < path.size(); ++i) {
    if (path[i].reason < Reason::kPartner) continue;
    const StepId step = path[i].step;
    const StepId next = path[(i + 1) % path.size()].step;
    const auto open = open_matches_.find(step);
    if (!is_cycle) {
      add(open->second.first);
    } else {
      add(operations_.at(path[(i + path.size() - 1) % path.size()].step));
      if (std::ranges::count(graph_.edges(step), next, &Edge::step) > 0) {
        add(operations_.at(next));
        continue;
      }
    }
    for (const int rank : open->second.missing) {
      if (WillNeverCome(open->second, future[rank]) == !is_cycle)
        (is_cycle ? hang.yet_to_call : hang.finished).insert(rank);
    }
    if (counterpart == nullptr) counterpart = CounterpartOf(open->second);
    if (counterpart != nullptr) {
      return {.rule = Rule::kBatchedNeedsBatched,
              .certain = !Uses(path, Reason::kBufferedData),
              .operations = {open->second.first, counterpart->first}};
    }
  }
  if (is_cycle) {
    hang.rule = RuleOfCycle(path, hang.operations);
    if (hang.rule == Rule::kUnorderedThreads) hang.certain = false;
  } else {
    const bool needs_only_communicator =
        path.back().reason == Reason::kFirstUse &&
        !IsCollective(hang.operations[0]);
    hang.rule = needs_only_communicator ? Rule::kFirstUseNeedsAll
                                        : Rule::kPeerHasFinished;
  }
  return hang;
}

std::optional<Hang> StreamModel::Search(const std::vector<FutureCalls>& future,
                                        Edges allowed) const {
  const auto known_edges = [&](StepId step) {
    std::vector<Edge> edges = graph_.edges(step);
    std::erase_if(edges, [&](const Edge& edge) {
      const bool connects = edge.reason == Reason::kFirstTransfer ||
                            edge.reason == Reason::kFirstUse;
      return (edge.reason == Reason::kBufferedData && allowed != Edges::kAll) ||
             (connects && allowed == Edges::kCertainWhenWarm);
    });
    return edges;
  };
  std::vector<Edge> path = graph_.FindCycle(graph_.Pending(), known_edges);
  if (!path.empty()) return Explain(path, /*is_cycle=*/true, future);
  if (view_ == View::kIssueOrder) return std::nullopt;

  // A call without a partner is no hang while nothing waits for it, as the
  // program may yet abort it.
  std::vector<StepId> awaited;
  for (const auto& [key, thread] : threads_)
    awaited.insert(awaited.end(), {thread.host, thread.stream});
  path = graph_.FindCycle(awaited, [&](StepId step) {
    std::vector<Edge> edges = known_edges(step);
    if (const auto open = open_matches_.find(step); open != open_matches_.end())
      std::ranges::copy(EdgesToFutureCalls(open->second, future),
                        std::back_inserter(edges));
    return edges;
  });
  if (!path.empty()) return Explain(path, /*is_cycle=*/true, future);

  path = graph_.FindPath(awaited, known_edges, [&](StepId step) {
    const auto open = open_matches_.find(step);
    return open != open_matches_.end() && !MayStayOpen(open->second) &&
           open->second.key.barrier_ranks.empty() &&
           std::ranges::any_of(open->second.missing, [&](int rank) {
             return WillNeverCome(open->second, future[rank]);
           });
  });
  if (path.empty()) return std::nullopt;
  return Explain(path, /*is_cycle=*/false, future);
}

std::optional<Hang> StreamModel::FindHang(
    const std::vector<FutureCalls>& future) const {
  std::optional<Hang> any = Search(future, Edges::kAll);
  // Barriers that wait only for each other are the harness's to report.
  if (!any ||
      std::ranges::all_of(any->operations, [](const OperationPtr& each) {
        return each->calls.empty();
      })) {
    return std::nullopt;
  }
  for (const Edges edges : {Edges::kCertainWhenWarm, Edges::kCertain}) {
    if (std::optional<Hang> hang = Search(future, edges)) return hang;
  }
  return any;
}

}  // namespace lockstep::internal::inline nccl
