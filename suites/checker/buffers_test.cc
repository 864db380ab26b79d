// Work that nobody waits for, buffers that are used in flight, and layouts.

#include <malloc.h>

#include <chrono>
#include <functional>
#include <stdexcept>
#include <thread>

#include "c10/core/InferenceMode.h"
#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

World Fails(FailureKind kind, const std::string& text) {
  return Ranks(2).FailsWith(kind, {text});
}

// Starts an allreduce, and runs `meanwhile` on rank 0 at a time when its call
// cannot yet complete.
WorkPtr WhileInFlight(const at::Tensor& tensor,
                      const std::function<void(const WorkPtr&)>& meanwhile) {
  if (Rank() != 0) Sync();
  WorkPtr work = AllReduce(tensor);
  if (Rank() == 0) {
    meanwhile(work);
    Sync();
  }
  return work;
}

DIST_TEST(Unwaited, WorkThatIsDropped,
          Fails(kUnwaitedWork, "ranks 0-1 dropped the work")) {
  const at::Tensor sum = at::ones({4});
  AllReduce(sum);
  EXPECT_THAT(sum, TensorEq(at::full({4}, 2.0))) << "only a consequence";
}

DIST_TEST(Unwaited, WorkThatOutlivesTheTest,
          Fails(kUnwaitedWork, "finished without having observed")) {
  [[maybe_unused]] static const WorkPtr work = AllReduce();
}

DIST_TEST(Unwaited, WorkThatWasPolledInVain,
          Fails(kUnwaitedWork, "rank 0 dropped")) {
  const WorkPtr work = WhileInFlight(at::ones({4}), [](const WorkPtr& own) {
    EXPECT_FALSE(own->isCompleted());
  });
  if (Rank() == 1) work->wait();
}

DIST_TEST(Unwaited, WorkThatGlooRunsLaterThoughAskedNotTo,
          Fails(kUnwaitedWork, "dropped")) {
  Tensors tensors = {at::ones({4})};
  Group()->allreduce(tensors, {.asyncOp = false});
}

DIST_TEST(Unwaited, IsOnlyAConsequenceOfAnException,
          Fails(kException, "dropped the work")) {
  const WorkPtr work = AllReduce();
  throw std::runtime_error("no more batches");
}

DIST_TEST(Unwaited, WorkThatWasOnlySynchronized,
          Fails(kUnwaitedWork, "barrier")) {
  Group()->barrier()->synchronize();  // On the CPU, this does nothing.
}

DIST_TEST(Observed, ByPolling, Ranks(2)) {
  const at::Tensor sum = RankValues({4});
  const WorkPtr work = AllReduce(sum);
  while (!work->isCompleted()) std::this_thread::yield();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
  EXPECT_TRUE(work->result().at(0).is_same(sum));
}

DIST_TEST(Observed, ByAFutureThatHasTheCallersTensor, Ranks(2)) {
  const at::Tensor sum = RankValues({4});
  const auto future = AllReduce(sum)->getFuture();
  future->waitAndThrow();
  EXPECT_TRUE(future->value().toTensorVector().at(0).is_same(sum));
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
}

DIST_TEST(Observed, ByAFutureThatHasViewsOfIt, Ranks(2)) {
  at::Tensor own = RankValues({4});
  at::Tensor all = at::empty({9}).slice(0, 1);
  const auto future =
      Group()->getDefaultBackend()->_allgather_base(all, own)->getFuture();
  future->waitAndThrow();
  const at::Tensor last = future->value().toTensorVector().back();
  EXPECT_EQ(last.data_ptr<float>() + last.numel(), all.data_ptr<float>() + 8);
}

DIST_TEST(Observed, ByAFutureThatFails, Ranks(2)) {
  const at::Tensor tensor = RankValues({4});
  Tensors tensors = {tensor};
  const auto future =
      Group()
          ->allreduce(tensors, {.reduceOp = c10d::ReduceOp::BAND})
          ->getFuture();
  EXPECT_THROW(future->waitAndThrow(), c10::Error);
  EXPECT_THAT(tensor, TensorEq(RankValues({4})));
}

DIST_TEST(Observed, ByAborting, Ranks(2)) {
  const at::Tensor tensor = RankValues({4});
  Receive(1 - Rank(), tensor)->abort();
  EXPECT_THAT(tensor, TensorEq(RankValues({4})));
}

DIST_TEST(Observed, ByASecondWaitAfterATimeout, Ranks(2)) {
  const at::Tensor sum = RankValues({4});
  WhileInFlight(sum, [](const WorkPtr& work) {
    EXPECT_THROW(work->wait(std::chrono::milliseconds(1)), c10::Error);
  })->wait();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
}

DIST_TEST(Observed, NotAtAllWhereThatIsAllowed, Ranks(2)) {
  const at::Tensor sum = RankValues({4});
  {
    const Allow allow(kUnwaitedWork);
    AllReduce(sum);
  }
  Group()->barrier()->wait();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
}

World Writes() {
  return Fails(kBufferRace, "wrote to a buffer of a call in flight");
}

DIST_TEST(Race, ThroughARawPointer, Writes()) {
  const at::Tensor tensor = at::zeros({1000});
  auto* const data = tensor.data_ptr<float>();
  const WorkPtr work = AllReduce(tensor);
  data[777] = 1;
  work->wait();
}

DIST_TEST(Race, ThatOnlyMovesElements, Writes()) {
  const Allow another_kind(kUnwaitedWork);
  const at::Tensor tensor = RankValues({4});
  auto* const data = tensor.data_ptr<float>();
  const WorkPtr work = AllReduce(tensor);
  std::swap(data[1], data[2]);
  work->wait();
}

DIST_TEST(Race, OnWhatIsBeingSent, Writes()) {
  const at::Tensor tensor = at::ones({8}).slice(0, 4);
  const WorkPtr work = Rank() == 0 ? Send(1, tensor) : Receive(0, tensor);
  if (Rank() == 0) tensor.add_(1);
  work->wait();
  if (Rank() == 1) {
    EXPECT_THAT(tensor, TensorEq(at::ones({4})));
  }
}

DIST_TEST(Race, ThatChangesNoValue, Writes()) {
  const at::Tensor tensor = at::ones({4});
  const WorkPtr work = AllReduce(tensor);
  tensor.div_(1);
  work->wait();
}

DIST_TEST(Race, BeforeAFutureCompletes, Writes()) {
  const at::Tensor tensor = at::ones({4});
  WhileInFlight(tensor, [&](const WorkPtr& work) {
    work->getFuture();
    tensor.zero_();
  })->wait();
}

DIST_TEST(Race, WithAResizeThatFreesTheMemory, Writes()) {
  const at::Tensor tensor = at::ones({1 << 18});
  const WorkPtr work = AllReduce(tensor);
  tensor.resize_({1 << 20});
  work->wait();
}

World Overlaps() { return Fails(kBufferRace, "overlaps one in flight"); }

DIST_TEST(Race, OfTwoReduces, Overlaps()) {
  const at::Tensor tensor = at::ones({8});
  const WorkPtr first = AllReduce(tensor.slice(0, 0, 5));
  AllReduce(tensor.slice(0, 4))->wait();
  first->wait();
}

DIST_TEST(Race, OfAReceiveWithASend, Overlaps()) {
  const at::Tensor tensor = at::ones({4});
  const WorkPtr send = Send(1 - Rank(), tensor);
  Receive(1 - Rank(), tensor)->wait();
  send->wait();
}

DIST_TEST(Race, OfOutputsThatAreOneTensor,
          Fails(kBufferRace, "outputs that overlap each other")) {
  AllGather(Tensors(2, at::empty({4})), at::ones({4}))->wait();
}

DIST_TEST(Race, OfAnInputInAPeersPart,
          Fails(kBufferRace, "rank 1 gave a call an input that overlaps")) {
  const Tensors parts = at::ones({2, 4}).unbind();
  AllGather(parts, parts[0])->wait();
}

at::Tensor BothRanksValues() {
  return at::cat({RankValues({4}, {}, 0), RankValues({4}, {}, 1)});
}

DIST_TEST(Legal, IsAGatherInPlace, Ranks(2)) {
  for (const bool flat : {false, true}) {
    at::Tensor all = at::zeros({8});
    at::Tensor own = all.chunk(2)[Rank()].copy_(RankValues({4}));
    const WorkPtr work =
        flat ? Group()->getDefaultBackend()->_allgather_base(all, own)
             : AllGather(all.chunk(2), own);
    work->wait();
    EXPECT_THAT(all, TensorEq(BothRanksValues()));
  }
}

DIST_TEST(Legal, IsAReduceScatterInPlace, Ranks(2)) {
  at::Tensor all = RankValues({8});
  at::Tensor own = all.chunk(2)[Rank()];
  Group()->getDefaultBackend()->_reduce_scatter_base(own, all)->wait();
  EXPECT_THAT(own, TensorEq(SumOfRankValues({8}).chunk(2)[Rank()]));
}

DIST_TEST(Legal, IsARootThatReadsAndSendsWhatItBroadcasts, Ranks(2)) {
  const at::Tensor tensor = RankValues({4});
  const WorkPtr work = Broadcast(tensor);
  (Rank() == 0 ? Send(1, tensor) : Receive(0))->wait();
  if (Rank() == 0) {
    EXPECT_THAT(tensor, TensorEq(RankValues({4})));
  }
  work->wait();
  EXPECT_THAT(tensor, TensorEq(RankValues({4}, {}, 0)));
}

DIST_TEST(Legal, AreWritesToOtherViewsOfTheStorage, Ranks(2)) {
  const at::Tensor table = at::zeros({4, 3});
  const WorkPtr work =
      AllGather({table.select(1, 0), table.select(1, 2)}, RankValues({4}));
  table.select(1, 1).fill_(7);
  work->wait();
  EXPECT_THAT(table,
              TensorEq(at::stack({RankValues({4}, {}, 0), at::full({4}, 7.0),
                                  RankValues({4}, {}, 1)},
                                 1)));
}

DIST_TEST(Legal, AreParametersAndInferenceTensors, Ranks(2)) {
  const at::Tensor parameter = RankValues({4}).requires_grad_();
  Broadcast(parameter)->wait();
  EXPECT_THAT(parameter, TensorEq(RankValues({4}, {}, 0)));

  const c10::InferenceMode inference;
  const at::Tensor sum = RankValues({4});
  AllReduce(sum)->wait();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
}

// Returns whether autograd throws after a gather into a saved tensor, and after
// a gather into a parameter.
std::vector<bool> AutogradThrows(c10d::Backend& backend) {
  const auto throws = [&](const at::Tensor& output, const at::Tensor& loss) {
    Lists lists = {{output, at::empty({4})}};
    Tensors inputs = {at::ones({4})};
    try {
      backend.allgather(lists, inputs)->wait();
      if (loss.defined()) loss.backward();
      return false;
    } catch (const c10::Error&) {
      return true;
    }
  };
  const at::Tensor weight = at::ones({4}).requires_grad_();
  const at::Tensor saved = at::ones({4});
  return {throws(saved, weight.dot(saved)), throws(weight, {})};
}

DIST_TEST(Shadows, HideNothingFromAutograd, Ranks(2)) {
  const auto backend = Group()->getDefaultBackend();
  EXPECT_EQ(AutogradThrows(*backend), AutogradThrows(*Unwrap(backend)));
}

DIST_TEST(Shadows, AreFreedOnceTheirWorkHasBeenWaitedFor, Ranks(2)) {
  const at::Tensor tensor = at::zeros({1 << 20});
  const auto allocated = [] {
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
  };
  AllReduce(tensor)->wait();
  const int64_t before = allocated();
  std::vector<WorkPtr> kept(20);
  for (WorkPtr& work : kept) (work = AllReduce(tensor))->wait();
  EXPECT_LT(allocated() - before, tensor.nbytes());
}

DIST_TEST(Legal, IsASparseReduce, Ranks(2)) {
  const at::Tensor own = at::eye(2)[Rank()].to_sparse();
  const WorkPtr work = AllReduce(own);
  work->wait();
  EXPECT_THAT(work->result().at(0).to_dense(), TensorEq(at::ones({2})));
}

DIST_TEST(Legal, IsAWriteThatAloneIsAllowed, Ranks(2)) {
  const at::Tensor tensor = at::ones({4});
  const WorkPtr work = AllReduce(tensor);
  {
    const Allow allow(kBufferRace);
    tensor.add_(1);
  }
  EXPECT_TRUE(work->wait());
}

DIST_TEST(Legal, IsADroppedSendThatIsAllowed, Ranks(2)) {
  if (Rank() == 0) {
    const Allow allow(kUnwaitedWork);
    Send(1, at::ones({4}));
  }
  Sync();
  if (Rank() == 0) return;
  const at::Tensor received = at::zeros({4});
  Receive(0, received)->wait();
  EXPECT_THAT(received, TensorEq(at::ones({4})));
}

DIST_TEST(Legal, IsARaceThatIsAllowed, Ranks(2)) {
  const Allow allow(kBufferRace);
  const at::Tensor tensor = at::ones({4});
  const WorkPtr work = AllReduce(tensor);
  Group()->barrier()->wait();
  tensor.add_(1);
  work->wait();
  EXPECT_THAT(tensor, TensorEq(at::full({4}, 3.0)));
}

DIST_TEST(Layout, ThatDiffersBetweenRanks,
          Fails(kStridedTensor, "with strides (1, 2)")) {
  AllReduce(Rank() == 0 ? at::ones({2, 3}) : at::ones({3, 2}).t())->wait();
}

DIST_TEST(Layout, ThatIsExpanded, Fails(kStridedTensor, "with strides (0)")) {
  AllReduce(at::ones({1}).expand({4}))->wait();
}

DIST_TEST(Layout, ThatAllRanksShareIsLegal, Ranks(2)) {
  const at::Tensor sum =
      RankValues({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast);
  AllReduce(sum)->wait();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({2, 3, 4, 5})));
}

DIST_TEST(Layout, ThatIsAllowedReachesTheBackend, Ranks(2)) {
  const Allow allow(kStridedTensor);
  const at::Tensor table = at::ones({2, 2});
  AllReduce(table.select(1, 0))->wait();
  EXPECT_THAT(table[0], TensorEq(at::full({2}, 2.0)));
}

}  // namespace
}  // namespace lockstep::checker_test
