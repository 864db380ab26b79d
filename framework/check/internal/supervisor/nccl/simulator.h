// A small simulator of hosts and CUDA streams under NCCL, for tests. It shares
// no code with the rules: it runs a program step by step, and sees whether it
// ends.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_SIMULATOR_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_SIMULATOR_H_

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <tuple>
#include <vector>

namespace lockstep::simulator {

struct Primitive {
  enum Type { kSend, kReceive, kAllReduce } type;
  int peer = -1;
};

struct Statement {
  enum Type { kCall, kBatch, kWait, kBlockingWait, kSync } type;
  int group = 0;
  std::vector<Primitive> primitives;
  int awaited = -1;  // For a wait, the index of an earlier statement.
};

struct Program {
  std::vector<std::vector<int>> groups;  // Their members.
  std::vector<std::vector<Statement>> ranks;
};

class Machine {
 public:
  // With `buffered`, a send ends without its receive.
  Machine(const Program& program, bool lazy, bool buffered)
      : program_(program),
        lazy_(lazy),
        buffered_(buffered),
        ranks_(program.ranks.size()) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) Label(rank);
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < std::ssize(ranks_); ++rank)
        moved = StepHost(rank) || StepStreams(rank) || moved;
    }
  }

  // The index of the statement in which the rank's host is blocked, or their
  // number if it has come to the end.
  size_t HostPosition(int rank) const { return ranks_[rank].next; }

  bool Hangs() const {
    for (size_t i = 0; i < ranks_.size(); ++i) {
      if (ranks_[i].next < program_.ranks[i].size()) return true;
      for (const auto& [stream, queue] : ranks_[i].queues) {
        if (!queue.empty()) return true;
      }
    }
    return false;
  }

 private:
  // A group, a communicator of it, a sender and a receiver, and a count from 0.
  // Statements of different ranks belong together if they have an equal label.
  using Name = std::tuple<int, bool, int, int, int>;

  struct Host {
    size_t next = 0;
    std::vector<std::vector<Name>> names;  // By statement and primitive.
    std::map<std::pair<int, int>, std::vector<size_t>> queues;
    std::set<size_t> awaited;
    std::map<size_t, std::set<size_t>> runs_after;
    std::set<size_t> ended;
    std::set<Name> reached;  // By the host.
    std::set<Name> started;  // By the device.
    std::set<int> communicators;
    int syncs = 0;
  };

  bool UsesPair(const Statement& statement) const {
    return lazy_ && statement.type == Statement::kCall &&
           statement.primitives[0].type != Primitive::kAllReduce;
  }

  void Label(int rank) {
    std::map<Name, int> counts;
    for (const Statement& statement : program_.ranks[rank]) {
      auto& names = ranks_[rank].names.emplace_back();
      for (const auto [type, peer] : statement.primitives) {
        Name name{statement.group, UsesPair(statement),
                  type == Primitive::kSend ? rank : peer,
                  type == Primitive::kReceive ? rank : peer, 0};
        const int count = counts[name]++;
        std::get<4>(name) = count;
        names.push_back(name);
      }
    }
  }

  // Whether the host can return from a call or a batch.
  bool Connect(int rank, const Statement& statement) {
    Host& host = ranks_[rank];
    const std::vector<Name>& names = host.names[host.next];
    if (lazy_ && !UsesPair(statement)) {
      host.communicators.insert(statement.group);
      for (const int member : program_.groups[statement.group]) {
        if (!ranks_[member].communicators.contains(statement.group))
          return false;
      }
    }
    host.reached.insert(names.begin(), names.end());
    for (size_t i = 0; i < names.size(); ++i) {
      const int peer = statement.primitives[i].peer;
      if (peer >= 0 && std::get<4>(names[i]) == 0 &&
          !ranks_[peer].reached.contains(names[i])) {
        return false;
      }
    }
    return true;
  }

  bool CanPass(int rank, const Statement& statement) {
    Host& host = ranks_[rank];
    switch (statement.type) {
      case Statement::kWait:
      case Statement::kBlockingWait:
        host.awaited.insert(statement.awaited);
        return statement.type == Statement::kWait ||
               host.ended.contains(statement.awaited);
      case Statement::kSync: {
        const auto& own = program_.ranks[rank];
        host.syncs = static_cast<int>(std::ranges::count(
            own.data(), &statement + 1, Statement::kSync, &Statement::type));
        return std::ranges::all_of(
            ranks_, [&](const Host& each) { return each.syncs >= host.syncs; });
      }
      default:
        if (!Connect(rank, statement)) return false;
        host.runs_after[host.next] = host.awaited;
        host.queues[{statement.group,
                     UsesPair(statement) ? statement.primitives[0].peer : -1}]
            .push_back(host.next);
        return true;
    }
  }

  bool StepHost(int rank) {
    Host& host = ranks_[rank];
    if (host.next == program_.ranks[rank].size()) return false;
    const auto shown = [&] {
      return std::tuple(host.next, host.reached.size(),
                        host.communicators.size(), host.syncs);
    };
    const auto before = shown();
    if (CanPass(rank, program_.ranks[rank][host.next])) ++host.next;
    return shown() != before;
  }

  bool CanEnd(const Statement& statement,
              const std::vector<Name>& names) const {
    for (size_t i = 0; i < names.size(); ++i) {
      const auto [type, peer] = statement.primitives[i];
      if (type == Primitive::kSend && buffered_) continue;
      for (const int partner :
           peer >= 0 ? std::vector{peer} : program_.groups[statement.group]) {
        if (!ranks_[partner].started.contains(names[i])) return false;
      }
    }
    return true;
  }

  bool StepStreams(int rank) {
    Host& host = ranks_[rank];
    const size_t before = host.started.size() + host.ended.size();
    for (auto& [stream, queue] : host.queues) {
      if (queue.empty()) continue;
      const size_t head = queue.front();
      if (!std::ranges::includes(host.ended, host.runs_after[head])) continue;
      host.started.insert(host.names[head].begin(), host.names[head].end());
      if (!CanEnd(program_.ranks[rank][head], host.names[head])) continue;
      host.ended.insert(head);
      queue.erase(queue.begin());
    }
    return host.started.size() + host.ended.size() != before;
  }

  const Program& program_;
  const bool lazy_;
  const bool buffered_;
  std::vector<Host> ranks_;
};

}  // namespace lockstep::simulator

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_SIMULATOR_H_
