// Programs that NCCL runs, and that must raise no false alarm.

#include <algorithm>
#include <optional>

#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

constexpr int kMicroBatches = 6;

// Makes a send and a receive with one peer. A null tensor leaves one out.
using SendAndReceive = absl::FunctionRef<void(int peer, const at::Tensor& out,
                                              const at::Tensor& in)>;

// One forward, one backward. Each stage adds 1 to what it passes on.
void RunPipeline(SendAndReceive transfer) {
  const auto exchange = [&](int peer, std::optional<double> out,
                            bool receives) {
    if (peer < 0 || peer == WorldSize()) return 0.0;
    const at::Tensor in = receives ? Filled(-1) : at::Tensor();
    transfer(peer, out ? Filled(*out + 1) : at::Tensor(), in);
    return receives ? First(in) : 0.0;
  };
  const int before = Rank() - 1;
  const int after = Rank() + 1;
  const int warm_up = WorldSize() - after;
  for (int i = 0; i < warm_up; ++i)
    exchange(after, exchange(before, {}, true), false);
  double input = exchange(before, {}, true);
  for (int i = warm_up; i < kMicroBatches; ++i) {
    EXPECT_EQ(input, Rank());
    const double gradient = exchange(after, input, true);
    EXPECT_EQ(gradient, warm_up);
    input = exchange(before, gradient, i + 1 < kMicroBatches);
  }
  for (int i = 0; i < warm_up; ++i)
    exchange(before, exchange(after, {}, true), false);
}

DIST_TEST(OneForwardOneBackward, RunsWithBatches, Nccl(4)) {
  Group()->barrier()->wait();
  RunPipeline([](int peer, const at::Tensor& out, const at::Tensor& in) {
    InBatch([&] {
      if (out.defined()) Send(peer, out);
      if (in.defined()) Receive(peer, in);
    })->wait();
  });
}

RULE(OneForwardOneBackwardWithoutBatches, Nccl(4), kDeadlock, "hang on NCCL") {
  RunPipeline([](int peer, const at::Tensor& out, const at::Tensor& in) {
    const bool sends_first = Faulty() || Rank() % 2 == 0;
    if (sends_first && out.defined()) Send(peer, out);
    const WorkPtr received = in.defined() ? Receive(peer, in) : nullptr;
    if (!sends_first && out.defined()) Send(peer, out);
    if (received) received->wait();
  });
}

DIST_TEST(OneForwardOneBackward, RunsWithAGroupForEachDirection, Nccl(4)) {
  const GroupPtr up = WarmUp();
  const GroupPtr down = WarmUp(NewGroup({0, 1, 2, 3}));
  RunPipeline([&](int peer, const at::Tensor& out, const at::Tensor& in) {
    if (out.defined()) Send(peer, out, peer > Rank() ? up : down);
    if (in.defined()) Receive(peer, in, peer > Rank() ? down : up)->wait();
  });
}

// One message of an interleaved pipeline, in which each rank has two stages.
struct Hop {
  int micro_batch;
  int number;  // How many hops the micro-batch has made before.
  int from;
  int to;
};

// Returns the hops of each tick. A micro-batch goes forward through all stages
// and back, so activations and gradients cross, also from the last rank to the
// first.
std::vector<std::vector<Hop>> InterleavedTicks() {
  const int last = 2 * WorldSize() - 1;
  const auto rank_after = [&](int hops) {
    return std::min(hops, 2 * last - hops) % WorldSize();
  };
  std::vector<std::vector<Hop>> ticks(2 * last + kMicroBatches);
  for (int i = 0; i < kMicroBatches; ++i) {
    for (int hop = 0; hop < 2 * last; ++hop)
      ticks[i + hop].push_back({i, hop, rank_after(hop), rank_after(hop + 1)});
  }
  return ticks;
}

// `run_tick` is given a function that makes the rank's calls of one tick.
void RunInterleaved(
    absl::FunctionRef<void(absl::FunctionRef<void()>)> run_tick) {
  Group()->barrier()->wait();
  Tensors held(kMicroBatches, Filled(0));
  for (const std::vector<Hop>& hops : InterleavedTicks()) {
    run_tick([&] {
      for (const Hop& hop : hops) {
        at::Tensor& data = held[hop.micro_batch];
        if (hop.from == Rank()) Send(hop.to, data + 1);
        if (hop.to != Rank()) continue;
        data = Filled(-1);
        if (const WorkPtr work = Receive(hop.from, data)) work->wait();
      }
    });
    for (const Hop& hop : hops) {
      if (hop.to != Rank()) continue;
      EXPECT_EQ(First(held[hop.micro_batch]), hop.number + 1);
    }
  }
}

DIST_TEST(AnInterleavedPipeline, RunsWithBatches, Nccl(3)) {
  RunInterleaved([](absl::FunctionRef<void()> calls) {
    if (const WorkPtr batch = InBatch(calls)) batch->wait();
  });
}

DIST_TEST(AnInterleavedPipeline, RunsWithOrderedSends, Nccl(3)) {
  RunInterleaved([](absl::FunctionRef<void()> calls) { calls(); });
}

DIST_TEST(ARing, PassesABlockAllTheWayRound, Nccl(5)) {
  at::Tensor block = Filled(Rank());
  for (int step = 0; step < WorldSize(); ++step) {
    const at::Tensor next = Filled(-1);
    InBatch([&] {
      Send(Next(), block);
      Receive(Previous(), next);
    })->wait();
    block = next;
  }
  EXPECT_EQ(First(block), Rank());
}

DIST_TEST(AMesh, OverlapsTheCallsOfItsAxes, Nccl(4)) {
  std::vector<GroupPtr> own;
  for (const auto& ranks : {std::vector{0, 1}, {2, 3}, {0, 2}, {1, 3}}) {
    if (GroupPtr group = NewGroup(ranks)) own.push_back(group);
  }
  Tensors sums;
  std::vector<WorkPtr> works;
  works.reserve(40);
  for (int i = 0; i < 40; ++i)
    works.push_back(AllReduce(sums.emplace_back(Filled(1)), own[i % 2]));
  if (Rank() % 2 == 0) std::ranges::reverse(works);
  WaitForAll(works);
  EXPECT_THAT(at::cat(sums).cpu(), TensorEq(at::full({160}, 2.0)));
}

}  // namespace
}  // namespace lockstep::nccl_rules
