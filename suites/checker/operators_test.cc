// Operators of LibTorch that use a buffer in flight, and those that may.

#include <functional>
#include <sstream>
#include <string>
#include <thread>

#include "ATen/core/dispatch/Dispatcher.h"
#include "c10/core/InferenceMode.h"
#include "suites/checker/calls.h"
#include "torch/library.h"

namespace lockstep::checker_test {
namespace {

using Use = std::function<void(const at::Tensor&)>;

World Reads(const std::string& name, int size = 2) {
  return Ranks(size).FailsWith(
      kBufferRace, {"read an output of a call in flight", name, ", in flight",
                    "operators_test.cc:"});
}

World Writes(const std::string& name) {
  return Ranks(2).FailsWith(kBufferRace,
                            {"wrote to a buffer of a call in flight", name});
}

void DuringAReduce(const at::Tensor& tensor, const Use& use) {
  const WorkPtr work = AllReduce(tensor);
  use(tensor);
  work->wait();
}

at::Tensor Indices(const std::vector<int64_t>& indices) {
  return at::tensor(indices, at::kLong);
}

// `name` is the operator that the report must mention.
struct NamedUse {
  std::string name;
  Use use;
};
std::string NameOf(const testing::TestParamInfo<NamedUse>& each) {
  return each.param.name + std::to_string(each.index);
}
void PrintTo(const NamedUse& each, std::ostream* out) { *out << each.name; }

class ARead : public testing::TestWithParam<NamedUse> {};
DIST_TEST_P(ARead, OfAnOutputIsARace, Reads("aten::" + GetParam().name)) {
  DuringAReduce(at::ones({2, 2}), GetParam().use);
}
INSTANTIATE_TEST_SUITE_P(
    , ARead,
    testing::ValuesIn(std::vector<NamedUse>{
        {"mul", [](auto& t) { t * 2; }},
        {"item", [](auto& t) { t[1][1].item(); }},
        {"clone", [](auto& t) { t.detach().t().clone(); }},
        {"to", [](auto& t) { t.to(at::kDouble); }},
        {"contiguous", [](auto& t) { t.t().contiguous(); }},
        {"cat", [](auto& t) { at::cat({at::ones({1, 2}), t}); }},
        {"copy_", [](auto& t) { at::empty({2, 2}).copy_(t); }},
        {"linear", [](auto& t) { at::linear(at::ones({2}), t); }},
        {"equal", [](auto& t) { t.equal(t); }},
        {"index_select", [](auto& t) { t.index_select(0, Indices({1})); }},
        {"_foreach_add", [](auto& t) { at::_foreach_add({t}, 1); }},
        {"", [](auto& t) { std::ostringstream() << t; }},
        {"", [](auto& t) { EXPECT_REPLICATED(t); }},
        {"sum",
         [](auto& t) {
           const c10::InferenceMode inference;
           t.sum();
         }},
        {"sum", [](auto& t) { std::thread([&] { t.sum(); }).join(); }}}),
    NameOf);

class AWrite : public testing::TestWithParam<NamedUse> {};
DIST_TEST_P(AWrite, ToAnInputIsARace, Writes("aten::" + GetParam().name)) {
  const at::Tensor input = at::ones({4});
  const WorkPtr work = AllGather(at::empty({2, 4}).unbind(), input);
  GetParam().use(input);
  work->wait();
}
// None of them changes a value, so the checksum would not find them.
INSTANTIATE_TEST_SUITE_P(
    , AWrite,
    testing::ValuesIn(std::vector<NamedUse>{
        {"fill_", [](auto& t) { t[3].fill_(1); }},
        {"copy_", [](auto& t) { t.data().copy_(at::ones({4})); }},
        {"abs", [](at::Tensor t) { at::abs_out(t, at::ones({4})); }},
        {"index_fill_", [](auto& t) { t.index_fill_(0, Indices({0}), 1); }},
        {"_foreach_mul_", [](auto& t) { at::_foreach_mul_({t}, 1); }}}),
    NameOf);

class EachDtype : public testing::TestWithParam<at::ScalarType> {};
DIST_TEST_P(EachDtype, IsWatched, Reads("aten::clone")) {
  const at::Tensor tensor = at::zeros({4}, GetParam());
  const WorkPtr work = Rank() == 0 ? Send(1, tensor) : Receive(0, tensor);
  tensor.clone();
  work->wait();
}
INSTANTIATE_TEST_SUITE_P(, EachDtype,
                         testing::Values(at::kBool, at::kByte, at::kLong,
                                         at::kBFloat16, at::kComplexDouble));

DIST_TEST(AnEarlyRead, IsFoundInAWorldOfOne, Reads("aten::sum", 1)) {
  DuringAReduce(at::ones({4}), [](auto& t) { t.sum(); });
}

DIST_TEST(AnEarlyRead, OfASparseTensorIsFound, Reads("aten::to_dense")) {
  DuringAReduce(at::eye(2).to_sparse(), [](auto& t) { t.to_dense(); });
}

DIST_TEST(AnEarlyRead, OfASparseTensorsValuesIsFound, Reads("aten::_values")) {
  DuringAReduce(at::eye(2).to_sparse(), [](auto& t) { t._values().sum(); });
}

DIST_TEST(ASparseTensor, MayNotBeWrittenThroughItsValues,
          Ranks(2).FailsWith(kBufferRace, {"aten::mul_"})) {
  const at::Tensor sparse = at::eye(2).to_sparse();
  const at::Tensor values = sparse._values();
  DuringAReduce(sparse, [&](auto&) { values.mul_(2); });
}

DIST_TEST(ASparseTensor, MayNotBeGivenToTwoCalls,
          Ranks(2).FailsWith(kBufferRace, {"overlaps one in flight"})) {
  DuringAReduce(at::eye(2).to_sparse(), [](auto& t) { AllReduce(t)->wait(); });
}

DIST_TEST(AnEarlyRead, OutranksTheExceptionThatItCaused, Reads("aten::item")) {
  DuringAReduce(at::full({1}, -1, at::kLong),
                [](const at::Tensor& t) { at::empty({t.item<int64_t>()}); });
}

DIST_TEST(AnEarlyRead, BeforeTheWaitForAFutureIsFound, Reads("aten::sum")) {
  const at::Tensor sum = at::ones({4});
  const WorkPtr work = AllReduce(sum);
  const auto future = work->getFuture();
  // This barrier bypasses the checker. It ensures that Gloo has completed the
  // call.
  Unwrap(Group()->getDefaultBackend())->barrier()->wait();
  sum.sum();
  future->wait();
}

class InReusedRanks : public testing::TestWithParam<int> {};
DIST_SUITE(InReusedRanks, Ranks(2).ReuseRanks());

// One place in the code gets four holds, so the fifth case needs new ones.
TEST_P(InReusedRanks, EachCaseHasItsFuturesHeldBack) {
  const auto future = AllReduce()->getFuture();
  Unwrap(Group()->getDefaultBackend())->barrier()->wait();
  EXPECT_FALSE(future->completed());
  future->wait();
}
INSTANTIATE_TEST_SUITE_P(Five, InReusedRanks, testing::Range(0, 5));

TORCH_LIBRARY(lockstep_test, library) {
  library.def("first(Tensor tensor) -> float", [](const at::Tensor& tensor) {
    return double{*tensor.const_data_ptr<float>()};
  });
}

DIST_TEST(AnEarlyRead, ByAnOperatorOfTheProgramsOwnIsFound,
          Reads("lockstep_test::first")) {
  DuringAReduce(at::ones({4}), [](const at::Tensor& tensor) {
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("lockstep_test::first", "")
        .typed<double(const at::Tensor&)>()
        .call(tensor);
  });
}

DIST_TEST(AnEarlyRead, ThroughARawPointerSeesTheOldValue, Ranks(2)) {
  const at::Tensor sum = at::full({4}, 7.0);
  DuringAReduce(sum, [](const at::Tensor& tensor) {
    EXPECT_EQ(tensor.const_data_ptr<float>()[3], 7);
  });
  EXPECT_THAT(sum, TensorEq(at::full({4}, 14.0)));
}

DIST_TEST(Legal, AreViewsAndShapes, Ranks(2)) {
  const at::Tensor sum = RankValues({2, 2});
  DuringAReduce(sum, [](const at::Tensor& t) {
    EXPECT_EQ(t.view({4}).narrow(0, 1, 2).unsqueeze(0).numel(), 2);
    for (const at::Tensor& same :
         {t.reshape({4}), t.flatten(), t.detach(), t.contiguous(), t.cpu(),
          t.to(at::kFloat), t.t(), t.chunk(2)[0], t.unbind()[0], t[0],
          t.expand({3, 2, 2}), t.view_as(t), t.tensor_split(2)[0]}) {
      EXPECT_TRUE(same.is_alias_of(t));
    }
    for (const at::Tensor& other :
         {at::empty_like(t), at::zeros_like(t), at::randn_like(t),
          t.new_ones({2, 2}), at::ones({2, 2}, at::kDouble).type_as(t)}) {
      EXPECT_TRUE(other.is_same_size(t));
    }
  });
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({2, 2})));
}

DIST_TEST(Legal, AreOtherPartsOfTheStorage, Ranks(2)) {
  const at::Tensor table = at::ones({3, 4});
  DuringAReduce(table[1], [&](const at::Tensor&) {
    table[0].add_(table[2]);
    table.index_fill_(0, Indices({2}), 5);
    EXPECT_EQ(table.index_select(0, Indices({0, 2})).sum().item<int>(), 28);
    EXPECT_EQ(at::embedding(table, Indices({2})).sum().item<int>(), 20);
  });
  EXPECT_THAT(table[1], TensorEq(at::full({4}, 2.0)));
}

DIST_TEST(Legal, IsAReadOfAnInput, Ranks(2)) {
  const at::Tensor input = RankValues({4});
  const WorkPtr work = AllGather(at::empty({2, 4}).unbind(), input);
  EXPECT_THAT(input, TensorEq(RankValues({4})));
  work->wait();
}

DIST_TEST(Legal, IsAUseInACallbackOrAfterTheFuture, Ranks(2)) {
  const at::Tensor mean = RankValues({4});
  AllReduce(mean)
      ->getFuture()
      ->then([&](c10::ivalue::Future&) { return mean.div_(2); },
             c10::TensorType::get())
      ->waitAndThrow();
  EXPECT_THAT(mean, TensorEq(SumOfRankValues({4}) / 2));
}

DIST_TEST(Legal, IsAUseAfterAPollOfTheFutureOrAWaitForTheWork, Ranks(2)) {
  for (const bool polls : {true, false}) {
    const at::Tensor sum = RankValues({4});
    const WorkPtr work = AllReduce(sum);
    const auto future = work->getFuture();
    while (polls && !future->completed()) std::this_thread::yield();
    if (!polls) work->wait();
    EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
  }
}

// Tests the checker's GPU logic without a GPU. For a backend named "nccl", the
// checker assumes that wait() only orders a stream. A sparse tensor has no
// shadow, just like a tensor on a GPU.
class LikeNccl : public c10d::Backend {
 public:
  LikeNccl() : Backend(Rank(), WorldSize()) {}
  // NOLINTNEXTLINE(readability-const-return-type): the base's signature.
  const std::string getBackendName() const override { return "nccl"; }

  WorkPtr allreduce(Tensors& /*tensors*/,
                    const c10d::AllreduceOptions& /*options*/) override {
    return c10::make_intrusive<Queued>(idle);
  }

  bool idle = false;  // As after a wait for the whole device.

 private:
  struct Queued : c10d::Work {
    explicit Queued(const bool& idle) : idle(idle) {}
    bool isCompleted() override { return idle; }
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
    const bool& idle;
  };
};

class OnAStream : public testing::Test {
 protected:
  WorkPtr Reduce(const at::Tensor& tensor) {
    Tensors tensors = {tensor};
    return backend_->allreduce(tensors);
  }

  const c10::intrusive_ptr<LikeNccl> real_ = c10::make_intrusive<LikeNccl>();
  const c10::intrusive_ptr<c10d::Backend> backend_ = Checked(real_, "own");
  const at::Tensor tensor_ = at::eye(2).to_sparse();
  const WorkPtr work_ = Reduce(tensor_);
};

DIST_TEST_F(OnAStream, AReadWithNoSynchronisationIsARace,
            Reads("aten::to_dense")) {
  tensor_.to_dense();
  work_->wait();
}

DIST_TEST_F(OnAStream, AWaitForALaterCallMayHaveOrderedIt, Ranks(2)) {
  Reduce(at::ones({1}))->wait();
  EXPECT_EQ(tensor_.to_dense().numel(), 4);
  work_->wait();
}

DIST_TEST_F(OnAStream, AWaitForTheDeviceMayHaveOrderedIt, Ranks(2)) {
  real_->idle = true;
  EXPECT_EQ(tensor_.to_dense().numel(), 4);
  work_->wait();
}

}  // namespace
}  // namespace lockstep::checker_test
