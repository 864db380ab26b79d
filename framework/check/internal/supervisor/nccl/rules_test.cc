// Holds the rules against the simulator, on random programs. suites/nccl_rules
// has a program for each rule, with its report.

#include "lockstep/check/internal/supervisor/nccl/rules.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <ranges>
#include <tuple>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "lockstep/check/internal/supervisor/nccl/simulator.h"

namespace lockstep::internal::inline nccl {
namespace {

using simulator::Machine;
using simulator::Primitive;
using simulator::Program;
using simulator::Statement;
using ::testing::IsEmpty;

constexpr int kPrograms = 1000;
constexpr int kThread = 7;

// Makes a sound program, and then perhaps swaps, drops or batches some calls.
class RandomProgram {
 public:
  RandomProgram(int seed, bool may_drop) : random_(seed) {
    const int size = 2 + Below(3);
    program_.ranks.resize(size);
    program_.groups.assign(2, std::vector<int>(size));
    for (auto& group : program_.groups)
      std::iota(group.begin(), group.end(), 0);
    program_.groups.push_back({0, size - 1});
    if (Below(2) == 0) WarmUp();
    const size_t warm_up = program_.ranks[0].size();
    for (int i = 1 + Below(7); i > 0; --i) AddStep();
    for (std::vector<Statement>& own : program_.ranks) {
      for (int i = Below(3); i > 0 && own.size() > warm_up + 1; --i)
        Mutate(own, warm_up + Below(own.size() - warm_up - 1), may_drop);
      AddWaits(own);
    }
  }

  const Program& program() const { return program_; }

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }

  void AddCollective(int group) {
    for (const int rank : program_.groups[group]) {
      program_.ranks[rank].push_back(
          {Statement::kCall, group, {{Primitive::kAllReduce}}});
    }
  }

  void AddTransfer(Statement::Type type, int group, int from, int to) {
    program_.ranks[from].push_back({type, group, {{Primitive::kSend, to}}});
    program_.ranks[to].push_back({type, group, {{Primitive::kReceive, from}}});
  }

  void WarmUp() {
    for (const int group : {0, 1}) {
      AddCollective(group);
      for (const int from : program_.groups[group]) {
        for (const int to : program_.groups[group]) {
          if (from != to) AddTransfer(Statement::kCall, group, from, to);
        }
      }
    }
  }

  void AddStep() {
    const int group = Below(3);
    std::vector<int> members = program_.groups[group];
    std::ranges::shuffle(members, random_);
    const int choice = Below(10);
    if (choice < 3) return AddCollective(group);
    if (choice == 3) {
      for (auto& own : program_.ranks) own.push_back({Statement::kSync});
      return;
    }
    AddTransfer(choice < 6 ? Statement::kBatch : Statement::kCall, group,
                members[0], members[1]);
  }

  void Mutate(std::vector<Statement>& own, size_t at, bool may_drop) {
    const auto first = own.begin() + static_cast<int>(at);
    const auto second = first + 1;
    const bool are_calls =
        first->type != Statement::kSync && second->type != Statement::kSync;
    const int choice = Below(8);
    if (choice == 0 && are_calls && may_drop) {
      own.erase(first);
    } else if (choice == 1 && are_calls && first->group == second->group) {
      first->type = Statement::kBatch;
      std::ranges::copy(second->primitives,
                        std::back_inserter(first->primitives));
      own.erase(second);
    } else {
      std::iter_swap(first, second);
    }
  }

  void AddWaits(std::vector<Statement>& own) {
    std::vector<int> calls;
    for (Statement& statement : std::exchange(own, {})) {
      if (statement.type != Statement::kSync)
        calls.push_back(static_cast<int>(own.size()));
      own.push_back(std::move(statement));
      if (calls.empty() || Below(3) > 0) continue;
      own.push_back(
          {.type = Below(4) == 0 ? Statement::kBlockingWait : Statement::kWait,
           .awaited =
               Below(2) == 0 ? calls.back() : calls[Below(calls.size())]});
    }
  }

  std::mt19937 random_;
  Program program_;
};

// Gives a program's events to the rules, with the ranks in a random order.
class Player {
 public:
  Player(const Program& program, NcclMode mode, int seed)
      : program_(program), ranks_(program.ranks.size()), random_(seed) {
    for (size_t group = 0; group < program.groups.size(); ++group)
      rules_.Apply(0, nccl_event::Join{group, program.groups[group], mode});
  }

  // Says that statement `index` of `rank` and the next could come in any order.
  void Unorder(int rank, size_t index) { unordered_ = {rank, index}; }

  // Plays one statement, or the end, of a rank that has not passed its `last`.
  // Returns false if there is none.
  bool Step(const std::vector<size_t>& last) {
    std::vector<int> ready;
    for (int i = 0; i < std::ssize(ranks_); ++i) {
      if (!ranks_[i].in_barrier && ranks_[i].next <= last[i])
        ready.push_back(i);
    }
    if (ready.empty()) return false;
    Play(ready[random_() % ready.size()]);
    if (random_() % 8 == 0) rules_.Advance();
    return true;
  }

  std::vector<size_t> Ends() const {
    std::vector<size_t> ends;
    ends.reserve(ranks_.size());
    for (const auto& own : program_.ranks) ends.push_back(own.size());
    return ends;
  }

  std::vector<Hang> Hangs() {
    rules_.Advance();
    return rules_.FindHangs(
        std::vector<FutureCalls>(ranks_.size(), {.thread = kThread}));
  }

  std::vector<Hang> HangsAtTheEnd() {
    while (Step(Ends())) continue;
    return Hangs();
  }

  bool IsIdle() { return !rules_.Advance(); }

 private:
  struct Rank {
    size_t next = 0;
    bool in_barrier = false;
    std::map<int, int64_t> collectives;
  };

  static int64_t Serial(size_t statement) {
    return 100 * static_cast<int64_t>(statement);
  }

  void Play(int rank) {
    const size_t index = ranks_[rank].next++;
    if (index == program_.ranks[rank].size())
      return rules_.Apply(rank, nccl_event::Finish{kThread});
    const Statement& statement = program_.ranks[rank][index];
    if (statement.type == Statement::kSync) return Sync(rank);
    if (statement.awaited >= 0) {
      return rules_.Apply(
          rank, nccl_event::Await{kThread, Serial(statement.awaited),
                                  statement.type == Statement::kBlockingWait});
    }
    constexpr Side kSides[] = {Side::kSend, Side::kReceive, Side::kCollective};
    const uint64_t group = statement.group;
    int64_t serial = Serial(index);
    for (const auto [type, peer] : statement.primitives) {
      const Call call{
          .side = kSides[type],
          .peer = peer,
          .batched = statement.type == Statement::kBatch,
          .needs_peers = type != Primitive::kSend,
          .group = group,
          .rank = rank,
          .serial = serial++,
          .number = peer < 0 ? ++ranks_[rank].collectives[statement.group] : 0};
      nccl_event::Issue issue{kThread, call};
      if (unordered_ == std::pair(rank, index)) issue.rivals = {kThread};
      rules_.Apply(rank, issue);
    }
    rules_.Apply(rank, nccl_event::EndBatch{kThread, group});
  }

  void Sync(int rank) {
    const std::vector<int>& all = program_.groups[0];
    rules_.EnterBarrier(rank, kThread, "Sync()", all);
    ranks_[rank].in_barrier = true;
    if (!std::ranges::all_of(ranks_, &Rank::in_barrier)) return;
    rules_.OpenBarriers(all);
    for (Rank& each : ranks_) each.in_barrier = false;
  }

  const Program& program_;
  std::vector<Rank> ranks_;
  std::mt19937 random_;
  std::pair<int, size_t> unordered_ = {-1, 0};
  NcclRules rules_{static_cast<int>(ranks_.size())};
};

// Whether the ranks could not make their collectives one at a time. Of a batch,
// all collectives are made together.
bool IssuesCollectivesOutOfOrder(Program program) {
  for (std::vector<Statement>& own : program.ranks) {
    for (Statement& statement : std::exchange(own, {})) {
      std::erase_if(statement.primitives,
                    [](const Primitive& each) { return each.peer >= 0; });
      if (statement.primitives.empty()) continue;
      own.push_back(statement);
      own.push_back({.type = Statement::kBlockingWait,
                     .awaited = static_cast<int>(own.size()) - 1});
    }
  }
  return Machine(program, /*lazy=*/false, /*buffered=*/false).Hangs();
}

class InMode : public testing::TestWithParam<NcclMode> {
 protected:
  static Machine Simulate(const Program& program, bool buffered = false) {
    return {program, GetParam() == NcclMode::kLazy, buffered};
  }
};

TEST_P(InMode, AWholeProgramHasAHangExactlyIfTheSimulatorFindsOne) {
  std::map<std::string, int> outcomes;
  for (int seed = 0; seed < kPrograms; ++seed) {
    const Program program = RandomProgram(seed, /*may_drop=*/false).program();
    Player player(program, GetParam(), seed);
    const std::vector<Hang> hangs = player.HangsAtTheEnd();
    const bool will = Simulate(program, /*buffered=*/true).Hangs();
    const bool may = Simulate(program).Hangs();
    const bool out_of_order = IssuesCollectivesOutOfOrder(program);
    ASSERT_EQ(!hangs.empty(), may || out_of_order) << "seed " << seed;
    ASSERT_EQ(std::ranges::any_of(hangs, &Hang::certain), will) << seed;
    ASSERT_EQ(player.IsIdle(), hangs.empty()) << "seed " << seed;
    ++outcomes[will ? "will" : may ? "may" : out_of_order ? "order" : "sound"];
  }
  EXPECT_THAT(
      outcomes,
      testing::AllOf(testing::SizeIs(4),
                     testing::Each(testing::Pair(testing::_, testing::Ge(5)))));
}

TEST_P(InMode, NoBeginningOfASoundProgramHasAHang) {
  for (int seed = 0; seed < kPrograms / 3; ++seed) {
    const Program program = RandomProgram(seed, /*may_drop=*/true).program();
    const bool will = Simulate(program, /*buffered=*/true).Hangs();
    if (will) continue;
    const bool may =
        Simulate(program).Hangs() || IssuesCollectivesOutOfOrder(program);
    Player player(program, GetParam(), seed);
    while (player.Step(player.Ends())) {
      const std::vector<Hang> hangs = player.Hangs();
      ASSERT_TRUE(may || hangs.empty()) << "seed " << seed;
      ASSERT_FALSE(std::ranges::any_of(hangs, &Hang::certain)) << seed;
    }
  }
}

// On real NCCL the calls after a blocked host are never made.
TEST_P(InMode, AHangIsFoundFromTheCallsThatBlockedHostsHaveMade) {
  for (int seed = 0; seed < kPrograms; ++seed) {
    const Program program = RandomProgram(seed, /*may_drop=*/true).program();
    const Machine machine = Simulate(program);
    if (!machine.Hangs()) continue;
    Player player(program, GetParam(), seed);
    std::vector<size_t> last = player.Ends();
    for (int i = 0; i < std::ssize(last); ++i)
      last[i] = machine.HostPosition(i);
    while (player.Step(last)) continue;
    const std::vector<Hang> hangs = player.Hangs();
    ASSERT_FALSE(hangs.empty()) << "seed " << seed;
    ASSERT_FALSE(DescribeHangs(hangs, {}).rows.empty()) << "seed " << seed;
  }
}

// Returns the last index of two neighbouring sends or receives that keep their
// partners if they are swapped, and of which neither makes a connection.
std::optional<size_t> SwappablePair(const std::vector<Statement>& own) {
  const auto channel = [&](size_t i) {
    const auto [type, peer] = own[i].primitives[0];
    return std::tuple(own[i].group, type, peer);
  };
  const auto is_warm_transfer = [&](size_t i) {
    if (own[i].type != Statement::kCall || own[i].primitives[0].peer < 0)
      return false;
    return std::ranges::any_of(std::views::iota(size_t{0}, i), [&](size_t j) {
      return own[j].type == Statement::kCall && channel(j) == channel(i);
    });
  };
  for (size_t i = own.size(); i-- > 1;) {
    if (is_warm_transfer(i - 1) && is_warm_transfer(i) &&
        channel(i - 1) != channel(i)) {
      return i - 1;
    }
  }
  return std::nullopt;
}

Program Swapped(Program program, int rank, int index) {
  std::vector<Statement>& own = program.ranks[rank];
  std::swap(own[index], own[index + 1]);
  for (Statement& each : own) {
    if (each.awaited == index || each.awaited == index + 1)
      each.awaited = 2 * index + 1 - each.awaited;
  }
  return program;
}

TEST_P(InMode, RivalsHaveAHangExactlyIfOneOfTheirOrdersHasOne) {
  std::map<bool, int> hangs_if_swapped;
  for (int seed = 0; seed < 5 * kPrograms; ++seed) {
    const Program program = RandomProgram(seed, /*may_drop=*/false).program();
    const std::optional<size_t> pair = SwappablePair(program.ranks[0]);
    if (!pair || IssuesCollectivesOutOfOrder(program)) continue;
    Player player(program, GetParam(), seed);
    player.Unorder(0, *pair);
    const bool as_made = Simulate(program).Hangs();
    const bool swapped =
        Simulate(Swapped(program, 0, static_cast<int>(*pair))).Hangs();
    ASSERT_EQ(!player.HangsAtTheEnd().empty(), as_made || swapped) << seed;
    ASSERT_EQ(player.IsIdle(), !as_made && !swapped) << "seed " << seed;
    if (!as_made) ++hangs_if_swapped[swapped];
  }
  EXPECT_GE(hangs_if_swapped[false], 5);
  EXPECT_GE(hangs_if_swapped[true], 5);
}

INSTANTIATE_TEST_SUITE_P(Nccl, InMode,
                         testing::Values(NcclMode::kLazy, NcclMode::kEager));

TEST(InBothModes, AHangIsFoundAndNamedForEachModeThatHasOne) {
  for (int seed = 0; seed < kPrograms; ++seed) {
    const Program program = RandomProgram(seed, /*may_drop=*/true).program();
    const bool lazy = Machine(program, true, false).Hangs();
    const bool eager = Machine(program, false, false).Hangs();
    const std::vector<Hang> hangs =
        Player(program, NcclMode::kLazyAndEager, seed).HangsAtTheEnd();
    const auto holds_for = [&](NcclMode mode) {
      return std::ranges::any_of(hangs, [&](const Hang& hang) {
        return hang.mode == mode || hang.mode == NcclMode::kLazyAndEager;
      });
    };
    ASSERT_TRUE(!lazy || holds_for(NcclMode::kLazy)) << "seed " << seed;
    ASSERT_TRUE(!eager || holds_for(NcclMode::kEager)) << "seed " << seed;
    for (const Hang& hang : hangs) {
      // These two rules also cover programs that need not hang.
      if (!hang.certain && (hang.rule == Rule::kCollectiveOrder ||
                            hang.rule == Rule::kBatchedNeedsBatched)) {
        continue;
      }
      ASSERT_TRUE(hang.mode == NcclMode::kEager || lazy) << "seed " << seed;
      ASSERT_TRUE(hang.mode == NcclMode::kLazy || eager) << "seed " << seed;
    }
  }
}

TEST(AReplay, IsMissingOnlyOnceThePeersDeviceHasFinished) {
  NcclRules rules(2);
  rules.Apply(0, nccl_event::Join{0, {0, 1}});
  rules.Apply(0, nccl_event::Replay{{.signature = {.replay_of = 1}}});
  for (const bool replays_may_follow : {true, false}) {
    rules.Apply(1, nccl_event::Finish{kThread, replays_may_follow});
    rules.Advance();
    EXPECT_EQ(rules.FindHangs({{}, {}}).empty(), replays_may_follow);
  }
}

TEST(ALongQueue, IsKeptUntilThePeerComesAndThenForgotten) {
  constexpr int kCalls = 5000;
  NcclRules rules(2);
  rules.Apply(0, nccl_event::Join{0, {0, 1}});
  for (const int rank : {0, 1}) {
    for (int i = 1; i <= kCalls; ++i) {
      rules.Apply(rank, nccl_event::Issue{kThread, {.serial = i, .number = i}});
    }
    EXPECT_EQ(rules.Advance(), rank == 0);
    EXPECT_THAT(rules.FindHangs({{}, {}}), IsEmpty());
  }
}

}  // namespace
}  // namespace lockstep::internal::inline nccl
