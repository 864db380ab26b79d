#include "lockstep/check/internal/supervisor/nccl/wait_graph.h"

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <utility>

namespace lockstep::internal::inline nccl {

StepId WaitGraph::Add(std::vector<Edge> edges, bool open) {
  steps_.emplace_hint(steps_.end(), ++last_, Step{std::move(edges), open});
  return last_;
}

void WaitGraph::AddEdge(StepId step, Edge edge) {
  if (IsPending(step)) steps_[step].edges.push_back(edge);
}

void WaitGraph::Close(StepId step) {
  if (IsPending(step)) steps_[step].open = false;
}

void WaitGraph::RemoveEdgesToMatches(StepId step) {
  if (!IsPending(step)) return;
  std::erase_if(steps_[step].edges, [](const Edge& edge) {
    return edge.reason >= Reason::kPartner;
  });
}

void WaitGraph::Advance() {
  // Each step is listed under one step that it still waits for, and is looked
  // at again when that one has happened.
  std::unordered_map<StepId, std::vector<StepId>> waiting_for;
  std::vector<StepId> to_try = Pending();
  std::ranges::reverse(to_try);
  while (!to_try.empty()) {
    const StepId id = to_try.back();
    to_try.pop_back();
    auto& [edges, open] = steps_.at(id);
    while (!edges.empty() && !IsPending(edges.back().step)) edges.pop_back();
    if (!edges.empty()) {
      waiting_for[edges.back().step].push_back(id);
    } else if (!open) {
      steps_.erase(id);
      if (const auto freed = waiting_for.extract(id)) {
        to_try.insert(to_try.end(), freed.mapped().begin(),
                      freed.mapped().end());
      }
    }
  }
}

std::vector<StepId> WaitGraph::Pending() const {
  std::vector<StepId> ids;
  ids.reserve(steps_.size());
  for (const auto& [id, step] : steps_) ids.push_back(id);
  return ids;
}

std::vector<Edge> WaitGraph::FindCycle(const std::vector<StepId>& roots,
                                       EdgesOf edges_of) const {
  // This is a depth-first search with a stack of its own, as a path can have
  // millions of steps.
  std::unordered_map<StepId, bool> is_on_path;
  std::vector<std::pair<StepId, std::vector<Edge>>> path = {{kNoStep, {}}};
  for (const StepId root : std::views::reverse(roots))
    path[0].second.push_back({root});
  while (!path.empty()) {
    auto& [step, untried] = path.back();
    if (untried.empty()) {
      is_on_path[step] = false;
      path.pop_back();
      continue;
    }
    const StepId next = untried.back().step;
    untried.pop_back();
    if (!IsPending(next)) continue;
    if (const auto [seen, is_new] = is_on_path.emplace(next, true); is_new) {
      path.emplace_back(next, edges_of(next));
    } else if (seen->second) {
      return FindPath({next}, edges_of, [&](StepId id) { return id == next; });
    }
  }
  return {};
}

std::vector<Edge> WaitGraph::FindPath(
    const std::vector<StepId>& roots, EdgesOf edges_of,
    absl::FunctionRef<bool(StepId)> is_goal) const {
  struct Visit {
    Edge edge;
    const Visit* before = nullptr;  // Null for a root.
  };
  std::deque<Visit> visits;
  std::unordered_map<StepId, bool> seen;
  for (const StepId root : roots) {
    if (IsPending(root)) visits.push_back({{root}});
  }
  for (size_t i = 0; i < visits.size(); ++i) {
    for (const Edge& edge : edges_of(visits[i].edge.step)) {
      if (!IsPending(edge.step) || std::exchange(seen[edge.step], true))
        continue;
      visits.push_back({edge, &visits[i]});
      if (!is_goal(edge.step)) continue;
      std::vector<Edge> path;
      for (const Visit* at = &visits.back(); at->before; at = at->before)
        path.push_back(at->edge);
      std::ranges::reverse(path);
      return path;
    }
  }
  return {};
}

}  // namespace lockstep::internal::inline nccl
