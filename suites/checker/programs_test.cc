// Random correct programs of calls over groups all pass. With any one fault
// added, each fails as that fault should.
//
// A program comes from its case's number and --lockstep_seed.

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <tuple>

#include "absl/random/distributions.h"
#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

enum class Op {
  kAllReduce,
  kBroadcast,
  kReduce,
  kTransfer,  // From `root` to `other`.
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kBarrier,
  kCount,
};

enum class Flaw {
  kNone,
  kShape,
  kDtype,
  kReduceOp,
  kRoot,
  kOtherOp,
  kLabel,
  kSwapped,
  kTag,
  kLeftOut,
  kRepeated,
  kDropped,
  kWritten,
  kReused,
  kStrided,
  kCount,
};

struct ProgramStep {
  Op op = Op::kBarrier;
  int group = 0;
  int root = 0;
  int other = 0;
  int tag = 0;
  int64_t size = 2;
  at::ScalarType dtype = at::kFloat;
  c10d::ReduceOp::RedOpType reduce = c10d::ReduceOp::SUM;
  std::string label;
  int delay = 0;  // How many later calls come before the wait.
  bool by_future = false;
  Flaw fault = Flaw::kNone;  // Set only for flaws that RunProgram() introduces.
};

struct Program {
  std::vector<std::vector<int>> groups;
  std::vector<std::vector<ProgramStep>> steps;  // By rank.
};

int SizeOfWorld(int number) { return 2 + number % 3; }

// Generates one global order of calls, from which each rank takes its own. Such
// a program cannot deadlock.
class Generator {
 public:
  explicit Generator(int number) : random_(Seed() * 1000 + number) {}

  Program Make(Flaw fault) {
    Program program{.steps =
                        std::vector<std::vector<ProgramStep>>(WorldSize())};
    for (int i = 0; i < 3; ++i) program.groups.push_back(Members(i == 0));
    const int faulty = Below(kSteps);
    for (int i = 0; i < kSteps; ++i) {
      // A later barrier would complete a dropped collective, which is legal.
      const bool must_suit =
          i == faulty || (i > faulty && fault == Flaw::kDropped);
      ProgramStep step = AnyStep(program);
      while (must_suit && !Suits(fault, step.op)) step = AnyStep(program);
      const std::vector<int>& members = program.groups[step.group];
      const std::vector<int> ranks =
          step.op == Op::kTransfer
              ? std::vector{members[step.root], members[step.other]}
              : members;
      const int faulty_rank =
          i == faulty ? ranks[Below(std::ssize(ranks))] : -1;
      for (const int rank : ranks) {
        step.delay = Below(4);
        step.by_future = Below(3) == 0 && step.op != Op::kTransfer &&
                         step.op != Op::kReduceScatter;
        ProgramStep second = step;
        second.size += 1;
        std::vector<ProgramStep> own = {step};
        if (i == faulty && fault == Flaw::kSwapped) own.push_back(second);
        if (rank == faulty_rank) AddFlaw(fault, std::ssize(members), own);
        std::ranges::copy(own, std::back_inserter(program.steps[rank]));
      }
    }
    return program;
  }

 private:
  static constexpr int kSteps = 24;

  int Below(int64_t limit) {
    return absl::Uniform<int>(random_, 0, static_cast<int>(limit));
  }

  std::vector<int> Members(bool all) {
    std::vector<int> ranks(WorldSize());
    std::iota(ranks.begin(), ranks.end(), 0);
    for (int drop = all ? 0 : Below(WorldSize() - 1); drop > 0; --drop) {
      ranks.erase(ranks.begin() + Below(std::ssize(ranks)));
    }
    return ranks;
  }

  ProgramStep AnyStep(const Program& program) {
    ProgramStep step{.op = static_cast<Op>(Below(static_cast<int>(Op::kCount))),
                     .group = Below(3)};
    const int size = static_cast<int>(program.groups[step.group].size());
    step.root = Below(size);
    step.other = (step.root + 1 + Below(size - 1)) % size;
    step.tag = Below(2);
    step.size = 2 + Below(3);
    step.dtype = Below(2) == 0 ? at::kFloat : at::kLong;
    step.reduce = Below(2) == 0 ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
    step.label = Below(2) == 0 && step.op != Op::kTransfer ? "" : "label";
    return step;
  }

  static bool Suits(Flaw fault, Op op) {
    switch (fault) {
      case Flaw::kReduceOp:
        return op == Op::kAllReduce || op == Op::kReduce ||
               op == Op::kReduceScatter;
      case Flaw::kRoot:
        return op == Op::kBroadcast || op == Op::kReduce || op == Op::kGather ||
               op == Op::kScatter;
      case Flaw::kOtherOp:
        return op != Op::kTransfer;
      case Flaw::kTag:
        return op == Op::kTransfer;
      case Flaw::kStrided:
        return op < Op::kTransfer;
      default:
        return op != Op::kBarrier;
    }
  }

  static void AddFlaw(Flaw fault, int64_t members,
                      std::vector<ProgramStep>& steps) {
    ProgramStep& step = steps[0];
    switch (fault) {
      case Flaw::kShape:
        step.size += 1;
        break;
      case Flaw::kDtype:
        step.dtype = at::kInt;
        break;
      case Flaw::kReduceOp:
        step.reduce = c10d::ReduceOp::MIN;
        break;
      case Flaw::kRoot:
        step.root = static_cast<int>((step.root + 1) % members);
        break;
      case Flaw::kOtherOp:
        step.op = step.op == Op::kBarrier ? Op::kAllReduce : Op::kBarrier;
        break;
      case Flaw::kLabel:
        step.label = "another";
        break;
      case Flaw::kSwapped:
        std::swap(steps[0], steps[1]);
        break;
      case Flaw::kTag:
        step.tag = 9;
        break;
      case Flaw::kLeftOut:
        steps.clear();
        break;
      case Flaw::kRepeated:
        steps.push_back(ProgramStep(step));
        break;
      default:
        step.fault = fault;
        step.by_future = false;
    }
  }

  std::mt19937_64 random_;
};

struct Started {
  WorkPtr work;
  at::Tensor buffer;  // One that the call reads or writes.
  int due = 0;
  bool by_future = false;
};

Started Start(const ProgramStep& step, c10d::Backend& backend) {
  const bool is_root = backend.getRank() == step.root;
  Tensors own = {step.fault == Flaw::kStrided
                     ? at::ones({step.size, 2}, step.dtype).select(1, 0)
                     : at::ones({step.size}, step.dtype)};
  at::Tensor all = at::ones({backend.getSize() * step.size}, step.dtype);
  Lists parts = {all.chunk(backend.getSize())};
  Lists roots = is_root ? parts : Lists();
  std::vector<int64_t> even;
  const auto call = [&] {
    switch (step.op) {
      case Op::kAllReduce:
        return backend.allreduce(own, {.reduceOp = step.reduce});
      case Op::kBroadcast:
        return backend.broadcast(own, {.rootRank = step.root});
      case Op::kReduce:
        return backend.reduce(own,
                              {.reduceOp = step.reduce, .rootRank = step.root});
      case Op::kTransfer:
        return is_root ? backend.send(own, step.other, step.tag)
                       : backend.recv(own, step.root, step.tag);
      case Op::kAllGather:
        return backend.allgather(parts, own);
      case Op::kGather:
        return backend.gather(roots, own, {.rootRank = step.root});
      case Op::kScatter:
        return backend.scatter(own, roots, {.rootRank = step.root});
      case Op::kReduceScatter:
        return backend._reduce_scatter_base(own[0], all,
                                            {.reduceOp = step.reduce});
      case Op::kAllToAll:
        return backend.alltoall_base(own[0] = all.clone(), all, even, even);
      default:
        return backend.barrier();
    }
  };
  WorkPtr work = call();
  return {std::move(work), own[0]};
}

void RunProgram(const Program& program) {
  std::vector<GroupPtr> groups;
  groups.reserve(program.groups.size());
  for (const std::vector<int>& members : program.groups) {
    groups.push_back(groups.empty() ? Group() : NewGroup(members));
  }
  std::deque<Started> open;
  const auto wait_until = [&](int now) {
    std::erase_if(open, [&](const Started& each) {
      if (each.due > now) return false;
      each.by_future ? each.work->getFuture()->waitAndThrow()
                     : static_cast<void>(each.work->wait());
      return true;
    });
  };
  int now = 0;
  for (const ProgramStep& step : program.steps[Rank()]) {
    const CallLabel label(step.label);
    Started started = Start(step, *groups[step.group]->getDefaultBackend());
    started.due = ++now + step.delay;
    started.by_future = step.by_future;
    if (step.fault == Flaw::kWritten) {
      *static_cast<char*>(started.buffer.data_ptr()) ^= 1;
    }
    if (step.fault == Flaw::kReused) AllReduce(started.buffer)->wait();
    if (step.fault != Flaw::kDropped) open.push_back(std::move(started));
    wait_until(now);
  }
  wait_until(now + 4);
}

World WorldFor(Flaw fault, int number) {
  World world = Ranks(SizeOfWorld(number));
  switch (fault) {
    case Flaw::kNone:
      return world;
    case Flaw::kTag:
    case Flaw::kLeftOut:
    case Flaw::kRepeated:
      return world.FailsWithAnyOf({kCollectiveMismatch, kDeadlock});
    case Flaw::kDropped:
      return world.FailsWith(kUnwaitedWork);
    case Flaw::kWritten:
    case Flaw::kReused:
      return world.FailsWith(kBufferRace);
    case Flaw::kStrided:
      return world.FailsWith(kStridedTensor);
    default:
      return world.FailsWith(kCollectiveMismatch);
  }
}

class Programs : public testing::TestWithParam<std::tuple<int, int>> {
 protected:
  static Flaw fault() { return static_cast<Flaw>(std::get<0>(GetParam())); }
  static int number() { return std::get<1>(GetParam()); }
};

DIST_TEST_P(Programs, GetTheirVerdict, WorldFor(fault(), number())) {
  RunProgram(
      Generator(number() + 100 * static_cast<int>(fault())).Make(fault()));
}

INSTANTIATE_TEST_SUITE_P(Correct, Programs,
                         testing::Combine(testing::Values(0),
                                          testing::Range(0, 45)));
INSTANTIATE_TEST_SUITE_P(
    Faulty, Programs,
    testing::Combine(testing::Range(1, static_cast<int>(Flaw::kCount)),
                     testing::Range(0, 6)));

}  // namespace
}  // namespace lockstep::checker_test
