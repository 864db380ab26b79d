// Checked(), around backends that a test makes itself.

#include <stdexcept>

#include "lockstep/groups/internal/torch_version.h"
#include "suites/checker/calls.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"

namespace lockstep::checker_test {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using Gloo = c10d::ProcessGroupGloo;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

BackendPtr NewGloo(int member = Rank(), int size = WorldSize()) {
  static int made = 0;
  const auto options = Gloo::Options::create();
  options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  return c10::make_intrusive<Gloo>(
      c10::make_intrusive<c10d::PrefixStore>(std::to_string(++made), Store()),
      member, size, options);
}

WorkPtr Sum(const BackendPtr& backend, const at::Tensor& tensor) {
  Tensors tensors = {tensor};
  return backend->allreduce(tensors);
}

TEST(Checked, DoesNothingOutsideATest) {
  struct Idle : c10d::Backend {
    Idle() : Backend(0, 1) {}
  };
  const BackendPtr backend = c10::make_intrusive<Idle>();
  EXPECT_EQ(Checked(backend, "idle", {5, 5}), backend);
}

DIST_TEST(Checked, IsUndoneByUnwrapAndNotDoneTwice, Ranks(2).NoGroup()) {
  const BackendPtr real = NewGloo();
  const BackendPtr checked = Checked(real, "own");
  EXPECT_NE(checked, real);
  EXPECT_EQ(Checked(checked, "again"), checked);
  EXPECT_EQ(Unwrap(checked), real);
  EXPECT_EQ(Unwrap(real), real);
  EXPECT_EQ(checked->getBackendName(), "gloo");
  checked->barrier()->wait();
  Sync();
}

DIST_TEST(Checked, RefusesRanksThatDoNotFit, Ranks(2)) {
  const BackendPtr real = Unwrap(Group()->getDefaultBackend());
  const auto refuses = [&](const std::vector<int>& ranks, const char* why) {
    EXPECT_THAT([&] { Checked(real, "own", ranks); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(why)));
  };
  refuses({0}, "the backend has 2 members");
  refuses({0, 2}, "different ranks from 0 to 1");
  refuses({1, 1}, "different ranks from 0 to 1");
  refuses({1, 0}, "of the backend");
}

DIST_TEST(Checked, NamesTheGroupAndItsRanksInTheWorld,
          Ranks(3).NoGroup().FailsWith(kCollectiveMismatch,
                                       {"in group \"stage <1>\"",
                                        "rank 2  allreduce  float32[3]"})) {
  if (Rank() == 1) return;
  const BackendPtr backend =
      Checked(NewGloo(Rank() == 2 ? 0 : 1, 2), "stage <1>", {2, 0});
  backend->barrier()->wait();
  Sum(backend, at::ones({1 + Rank()}))->wait();
}

DIST_TEST(Checked, TellsApartGroupsOfOneName, Ranks(2).NoGroup()) {
  const BackendPtr backends[] = {Checked(NewGloo(), "own"),
                                 Checked(NewGloo(), "own")};
  const WorkPtr first = Sum(backends[Rank()], at::ones({1 + Rank()}));
  Sum(backends[1 - Rank()], at::ones({2 - Rank()}))->wait();
  first->wait();
  Sync();
}

DIST_TEST(Checked, OnOneRankAloneIsAnError,
          Ranks(2).NoGroup().FailsWith(kError, {"not all members",
                                                "rank 0  Checked(backend"})) {
  const BackendPtr backend =
      Rank() == 0 ? Checked(NewGloo(), "own") : NewGloo();
  Sum(backend, at::ones({4}))->wait();
  Sync();
  backend->abort();  // An abort excuses unanswered calls, but not this mistake.
}

DIST_TEST(Checked, UnderDifferentNamesIsAnError,
          Ranks(2).NoGroup().FailsWith(kError, {"\"own 0\"", "\"own 1\""})) {
  const BackendPtr backend =
      Checked(NewGloo(), "own " + std::to_string(Rank()));
  Sum(backend, at::ones({4}))->wait();
  Sync();
}

// Makes calls that disagree in a way that Gloo does not notice.
void Disagree(const BackendPtr& backend) {
  Sum(backend, at::ones({4}, backend->getRank() == 0 ? at::kFloat : at::kInt))
      ->wait();
}

World FindsItIn(const std::string& group, int size) {
  return Ranks(size).FailsWith(kCollectiveMismatch,
                               {"in group \"" + group + "\"", "in the dtype"});
}

DIST_TEST(ANewBackend, FromShrinkIsChecked, FindsItIn("shrunk from own", 3)) {
  // Only NCCL can shrink.
  struct Shrinking : c10d::Backend {
    Shrinking() : Backend(Rank(), WorldSize()) {}
    BackendPtr shrink(const std::vector<int64_t>& /*excluded*/, int /*flags*/,
                      const c10::intrusive_ptr<Options>& /*options*/) override {
      return NewGloo(Rank() - 1, 2);
    }
  };
  const BackendPtr backend = Checked(c10::make_intrusive<Shrinking>(), "own");
  if (Rank() > 0) Disagree(backend->shrink({0}));
}

BackendPtr MergedInReverse() {
  const GroupPtr alone[] = {NewGroup({0}), NewGroup({1})};
  const BackendPtr own = alone[Rank()]->getDefaultBackend();
  return own->merge(c10::make_intrusive<c10d::PrefixStore>("merged", Store()),
                    own->getBackendOptions(), 1 - Rank(), 2);
}

DIST_TEST(ANewBackend, FromMergeIsChecked, FindsItIn("merged", 2)) {
  Disagree(MergedInReverse());
}

DIST_TEST(ANewBackend, FromMergeTakesRightCalls, Ranks(2)) {
  const BackendPtr merged = MergedInReverse();
  Tensors tensors = {RankValues({4})};
  merged->broadcast(tensors)->wait();
  EXPECT_THAT(tensors[0], TensorEq(RankValues({4}, {}, 1)));
  Sync();
}

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
BackendPtr ReconfiguredInReverse() {
  Store()->set(std::to_string(Rank()), Group()->get_reconfigure_handle());
  c10d::ReconfigureOptions options;
  options.uuid = 1;
  options.handles =
      std::vector{Store()->get_to_str("1"), Store()->get_to_str("0")};
  Group()->reconfigure(options)->wait();
  return Group()->getDefaultBackend();
}

DIST_TEST(ANewBackend, FromReconfigureIsChecked,
          FindsItIn("reconfigured 1", 2)) {
  Disagree(ReconfiguredInReverse());
}

DIST_TEST(ANewBackend, FromReconfigureTakesRightCalls, Ranks(2)) {
  const BackendPtr backend = ReconfiguredInReverse();
  Tensors tensors = {RankValues({4})};
  (Rank() == 0 ? backend->send(tensors, 0, 0) : backend->recv(tensors, 1, 0))
      ->wait();
  EXPECT_THAT(tensors[0], TensorEq(RankValues({4}, {}, 0)));
}
#endif

DIST_TEST(Checked, LetsAPeerThatClosesItsBackendEndAWait, Ranks(2).NoGroup()) {
  const BackendPtr backend = Checked(NewGloo(), "own");
  Sync();
  if (Rank() == 0) {
    EXPECT_THROW(Sum(backend, at::ones({4}))->wait(), std::exception);
  }
}

// Completes each call before it returns, with a work or without.
class Blocking : public c10d::Backend {
 public:
  Blocking() : Backend(Rank(), WorldSize()) {}

  WorkPtr allreduce(Tensors& tensors,
                    const c10d::AllreduceOptions& options) override {
    WorkPtr work = gloo_->allreduce(tensors, options);
    work->wait();
    return options.asyncOp ? work : nullptr;
  }

 private:
  const BackendPtr gloo_ = Unwrap(Group()->getDefaultBackend());
};

DIST_TEST(ABlockingBackend, NeedsNoWait, Ranks(2)) {
  const BackendPtr backend = Checked(c10::make_intrusive<Blocking>(), "own");
  for (const bool async : {true, false}) {
    Tensors sum = {RankValues({4})};
    EXPECT_EQ(backend->allreduce(sum, {.asyncOp = async}) != nullptr, async);
    EXPECT_THAT(sum[0], TensorEq(SumOfRankValues({4})));
  }
}

DIST_TEST(ABlockingBackend, DeadlocksInTheCall,
          Ranks(2).FailsWith(kDeadlock, {"in group \"own\""})) {
  const BackendPtr backend = Checked(c10::make_intrusive<Blocking>(), "own");
  if (Rank() == 0) Sum(backend, at::ones({4}));
}

DIST_TEST(Checked, TakesAWaitForAllPendingWorks, Ranks(2)) {
  struct Draining : c10d::Backend {
    Draining() : Backend(Rank(), WorldSize()) {}
    WorkPtr allreduce(Tensors& tensors,
                      const c10d::AllreduceOptions& options) override {
      return gloo->allreduce(tensors, options);
    }
    void waitForPendingWorks() override { gloo->barrier()->wait(); }
    const BackendPtr gloo = Unwrap(Group()->getDefaultBackend());
  };
  const BackendPtr backend = Checked(c10::make_intrusive<Draining>(), "own");
  const at::Tensor sum = RankValues({4});
  if (Rank() == 1) Sync();
  const WorkPtr work = Sum(backend, sum);
  if (Rank() == 0) Sync();
  backend->waitForPendingWorks();
  EXPECT_THAT(sum, TensorEq(SumOfRankValues({4})));
}

// Gloo does not support batches, so this imitates NCCL: the calls in a batch
// return no work of their own.
class Batching : public c10d::Backend {
 public:
  Batching() : Backend(Rank(), WorldSize()) {}

  void startCoalescing() override { batch_ = c10::make_intrusive<Batch>(); }
  WorkPtr endCoalescing() override { return std::move(batch_); }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    batch_->works.push_back(gloo_->send(tensors, to, tag));
    return nullptr;
  }
  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    batch_->works.push_back(gloo_->recv(tensors, from, tag));
    return nullptr;
  }

 private:
  struct Batch : c10d::Work {
    bool wait(std::chrono::milliseconds timeout) override {
      for (const WorkPtr& work : works) work->wait(timeout);
      return true;
    }
    std::vector<WorkPtr> works;
  };

  const BackendPtr gloo_ = Unwrap(Group()->getDefaultBackend());
  c10::intrusive_ptr<Batch> batch_;
};

class ABatch : public testing::Test {
 protected:
  WorkPtr Exchange(int tag = 0) {
    backend_->startCoalescing();
    backend_->send(out_, 1 - Rank(), 0);
    backend_->recv(in_, 1 - Rank(), tag);
    return backend_->endCoalescing();
  }

  const BackendPtr backend_ = Checked(c10::make_intrusive<Batching>(), "own");
  Tensors out_ = {RankValues({4})};
  Tensors in_ = {at::zeros({4})};
};

DIST_TEST_F(ABatch, CompletesWithItsOneWork, Ranks(2)) {
  Exchange()->wait();
  EXPECT_THAT(in_[0], TensorEq(RankValues({4}, {}, 1 - Rank())));
}

DIST_TEST_F(ABatch, IsMatched, Ranks(2).FailsWith(kCollectiveMismatch)) {
  if (Rank() == 1) in_ = {at::zeros({5})};
  Exchange()->wait();
}

DIST_TEST_F(ABatch, MustBeWaitedFor, Ranks(2).FailsWith(kUnwaitedWork)) {
  Exchange();
}

DIST_TEST_F(ABatch, KeepsItsBuffersInFlight, Ranks(2).FailsWith(kBufferRace)) {
  const WorkPtr work = Exchange();
  out_[0].zero_();
  work->wait();
}

DIST_TEST_F(ABatch, CanDeadlock, Ranks(2).FailsWith(kDeadlock, {"tag 1"})) {
  Exchange(/*tag=*/1)->wait();
}

}  // namespace
}  // namespace lockstep::checker_test
