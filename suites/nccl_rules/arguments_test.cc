// The arguments that NCCL takes and refuses, and the values that it gives.

#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

using Lists = std::vector<Tensors>;
using Op = c10d::ReduceOp;

at::Tensor Values(at::IntArrayRef shape, int rank = Rank()) {
  const int64_t count = c10::multiply_integers(shape);
  return (at::arange(count, at::device(Device()).dtype(at::kFloat)) +
          100 * rank)
      .view(shape);
}

at::Tensor SumOfValues(at::IntArrayRef shape) {
  at::Tensor sum = Values(shape, 0);
  for (int rank = 1; rank < WorldSize(); ++rank) sum += Values(shape, rank);
  return sum;
}

at::Tensor Transposed(const at::Tensor& tensor) {
  return tensor.t().contiguous().t();
}

at::Tensor ChannelsLast(const at::Tensor& tensor) {
  return tensor.contiguous(at::MemoryFormat::ChannelsLast);
}

double Reduced(double own, at::ScalarType dtype, const Op& reduce) {
  const at::Tensor tensor = Filled(own, dtype);
  AllReduce(tensor, Group(), reduce)->wait();
  return First(dtype == at::kBool ? tensor.view(at::kByte) : tensor);
}

c10::intrusive_ptr<c10d::Backend> OwnBackend() {
  return Group()->getDefaultBackend();
}

DIST_TEST(Nccl, LacksSomeOfGloosCalls, Nccl(2)) {
  Tensors one = {Filled(1)};
  Tensors two = {Filled(1), Filled(1)};
  Lists lists = {{Filled(0)}, {Filled(0)}};
  EXPECT_THROW(OwnBackend()->recvAnysource(one, 0), c10::NotImplementedError);
  EXPECT_THROW(OwnBackend()->monitoredBarrier({}), c10::Error);
  EXPECT_THROW(OwnBackend()->allgather_coalesced(lists, one),
               c10::NotImplementedError);
  EXPECT_THROW(AllReduce(Filled(1).to_sparse()), c10::Error);
  EXPECT_THROW(Group()->allreduce(two), c10::Error);
  EXPECT_THROW(Group()->broadcast(two), c10::Error);
  EXPECT_EQ(Reduced(1, at::kFloat, Op::SUM), 2);
}

RULE(BitwiseReductionsThrow, Nccl(2), kException, "Cannot use ReduceOp.B") {
  EXPECT_EQ(Reduced(Rank(), at::kInt, Faulty() ? Op::BOR : Op::MAX), 1);
}

RULE(PremulSumNeedsFloats, Nccl(2), kException, "half") {
  Op reduce;
  reduce.op_ = Op::PREMUL_SUM;
  reduce.supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(3.0);
  EXPECT_EQ(Reduced(2, Faulty() ? at::kInt : at::kFloat, reduce), 12);
}

RULE(BoolsHaveASumButNoAverage, Nccl(2), kException, "AVG with boolean") {
  EXPECT_EQ(Reduced(1, at::kBool, Faulty() ? Op::AVG : Op::SUM), 1);
}

DIST_TEST(AnAverage, ScalesFloatsFirstAndDividesIntegersLast, Nccl(2)) {
  EXPECT_EQ(Reduced(60000, at::kHalf, Op::AVG), 60000);
  EXPECT_EQ(Reduced(Rank() + 1, at::kInt, Op::AVG), 1);
  EXPECT_EQ(Reduced(3, at::kLong, Op::AVG), 3);
  EXPECT_EQ(Reduced(-Rank() - 1, at::kChar, Op::AVG), -1);
}

DIST_TEST(Sends, TakeFloat8ButNotEveryDtype, Nccl(2)) {
  const auto transfer = [](at::ScalarType dtype) {
    const at::Tensor data = Filled(2 - Rank()).to(dtype);
    (Rank() == 0 ? Send(1, data) : Receive(0, data))->wait();
    return First(data.to(at::kFloat));
  };
  for (const auto dtype :
       {at::kShort, at::kUInt16, at::kUInt32, at::kUInt64, at::kComplexFloat})
    EXPECT_THROW(transfer(dtype), c10::TypeError) << dtype;
  EXPECT_EQ(transfer(at::kFloat8_e4m3fn), 2);
}

RULE(ATransposedAllReduceThrows, Nccl(2), kException, "must be contiguous") {
  const at::Tensor values = Values({2, 3, 4, 5});
  const at::Tensor sum =
      Faulty() ? values.transpose(0, 3) : ChannelsLast(values);
  AllReduce(sum)->wait();
  EXPECT_THAT(sum, TensorEq(SumOfValues({2, 3, 4, 5})));
}

RULE(SendsGoInMemoryOrder, Nccl(2), kStridedTensor, "order of the elements") {
  at::Tensor data = Values({2, 3});
  if (Rank() == 0 || !Faulty()) data = Transposed(data);
  (Rank() == 0 ? Send(1, data) : Receive(0, data))->wait();
  EXPECT_THAT(data, TensorEq(Values({2, 3}, 0)));
}

at::Tensor ReduceScattered(at::Tensor input) {
  at::Tensor own = at::empty({2, 3}, input.options());
  OwnBackend()->_reduce_scatter_base(own, input)->wait();
  return own;
}

RULE(AFlatReduceScatterIgnoresStrides, Nccl(2), kStridedTensor,
     "strides (1, 4)") {
  const at::Tensor input = Values({4, 3});
  EXPECT_THAT(ReduceScattered(Faulty() ? Transposed(input) : input),
              TensorEq(SumOfValues({4, 3}).chunk(2)[Rank()]));
}

DIST_TEST(AFlatReduceScatterIgnoresStrides, AndGivesNcclsResultIfAllowed,
          Nccl(2)) {
  const Allow allow(kStridedTensor);
  EXPECT_THAT(
      ReduceScattered(Transposed(Values({4, 3}))),
      TensorEq(SumOfValues({4, 3}).t().reshape({4, 3}).chunk(2)[Rank()]));
}

RULE(GathersOutputsAreRawMemory, Nccl(2), kStridedTensor, "strides (1, 2)") {
  Tensors own = {Values({2, 3})};
  Lists all;
  if (Rank() == 0) {
    all = {{Values({2, 3}), Values({2, 3})}};
    if (Faulty()) all[0][1] = Transposed(all[0][1]);
  }
  Group()->gather(all, own)->wait();
  if (Rank() == 0) {
    EXPECT_THAT(all[0][1], TensorEq(Values({2, 3}, 1)));
  }
}

RULE(ScattersOutputIsRawMemory, Nccl(2), kStridedTensor, "strides (2)") {
  Tensors own = {Values({6}).slice(0, 0, Faulty() ? 6 : 3, Faulty() ? 2 : 1)};
  Lists all;
  if (Rank() == 0) all = {{Values({3}, 5), Values({3}, 6)}};
  Group()->scatter(own, all)->wait();
  EXPECT_THAT(own[0], TensorEq(Values({3}, 5 + Rank())));
}

RULE(AListReduceScatterDropsChannelsLast, Nccl(2), kStridedTensor,
     "[2, 3, 4, 5]") {
  const std::vector<int64_t> shape = {2, 3, 4, 5};
  Tensors own = {Faulty() ? ChannelsLast(Values(shape)) : Values(shape)};
  Lists all = {{Values(shape), ChannelsLast(Values(shape))}};
  Group()->reduce_scatter(own, all)->wait();
  EXPECT_THAT(own[0], TensorEq(SumOfValues(shape)));
}

RULE(CoalescedTensorsNeedOneOrder, Nccl(2), kStridedTensor,
     "order of the elements") {
  Tensors sums = {Values({2}), Values({2, 3})};
  if (Rank() == 0 || !Faulty()) sums[1] = Transposed(sums[1]);
  Group()->allreduce_coalesced(sums)->wait();
  EXPECT_THAT(sums[1], TensorEq(SumOfValues({2, 3})));
}

RULE(AFlatGatherNeedsOneOrder, Nccl(2), kStridedTensor, "beside a") {
  at::Tensor own = ChannelsLast(Values({1, 3, 4, 5}));
  at::Tensor all = Values({2, 3, 4, 5});
  if (!Faulty()) all = ChannelsLast(all);
  OwnBackend()->_allgather_base(all, own)->wait();
  EXPECT_THAT(all[1], TensorEq(Values({3, 4, 5}, 1)));
}

// With a `step` of 0 the parts are even.
void GatherAndScatterLists(int step) {
  const auto parts = [&](const auto& make) {
    Lists lists(1);
    for (int i = 0; i < WorldSize(); ++i)
      lists[0].push_back(make(i, 2 + i * step));
    return lists;
  };
  const int64_t count = 2 + Rank() * step;
  Tensors own = {Values({count})};
  Lists all = parts([](int /*i*/, int64_t n) { return Values({n}, -1); });
  Group()->allgather(all, own)->wait();
  EXPECT_THAT(at::cat(all[0]), TensorEq(at::cat(parts([](int i, int64_t n) {
                return Values({n}, i);
              })[0])));
  all = parts([](int i, int64_t n) { return Values({n}) + i; });
  Group()->reduce_scatter(own, all)->wait();
  EXPECT_THAT(own[0], TensorEq(SumOfValues({count}) + Rank() * WorldSize()));
}

DIST_TEST(Lists, MayBeEvenOrUneven, Nccl(3)) {
  for (const int step : {0, 1, -1}) GatherAndScatterLists(step);
}

DIST_TEST(RootedCalls, ChangeOnlyWhatNcclDoes, Nccl(3)) {
  Tensors data = {Values({5})};
  c10d::ReduceOptions to_one;
  to_one.rootRank = 1;
  Group()->reduce(data, to_one)->wait();
  EXPECT_THAT(data[0], TensorEq(Rank() == 1 ? SumOfValues({5}) : Values({5})));
  data = {at::complex(Values({5}), -Values({5}))};
  Group()->broadcast(data, {.rootRank = 2})->wait();
  EXPECT_THAT(at::imag(data[0]), TensorEq(-Values({5}, 2)));
}

DIST_TEST(AllToAll, TakesListsAndSplits, Nccl(3)) {
  Tensors given;
  Tensors taken;
  Tensors expected;
  for (int i = 0; i < 3; ++i) {
    given.push_back(Values({i, 2}));
    taken.push_back(Values({Rank(), 2}, -1));
    expected.push_back(Values({Rank(), 2}, i));
  }
  Group()->alltoall(taken, given)->wait();
  EXPECT_THAT(at::cat(taken), TensorEq(at::cat(expected)));

  at::Tensor input = at::cat(given);
  at::Tensor output = at::empty_like(at::cat(taken));
  std::vector<int64_t> input_splits = {0, 1, 2};
  std::vector<int64_t> output_splits(3, Rank());
  OwnBackend()
      ->alltoall_base(output, input, output_splits, input_splits)
      ->wait();
  EXPECT_THAT(output, TensorEq(at::cat(expected)));
}

}  // namespace
}  // namespace lockstep::nccl_rules
