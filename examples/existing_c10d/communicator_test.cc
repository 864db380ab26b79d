#include "communicator.h"

#include "lockstep/torch.h"

namespace example {
namespace {

// The fixture and its tests are as they were when torchrun started them.
class CommunicatorTest : public testing::Test {
 protected:
  // No rank may close its connections while a peer still uses them.
  void TearDown() override { communicator_.Barrier(); }

  Communicator communicator_;
};

// The one line that Lockstep adds.
DIST_SUITE(CommunicatorTest, lockstep::World(2, 4).NoGroup());

TEST_F(CommunicatorTest, AveragesOverRanks) {
  const at::Tensor own = at::full({3}, 2.0 * communicator_.rank());
  EXPECT_TRUE(
      communicator_.Mean(own).equal(at::full({3}, communicator_.size() - 1.0)));
}

TEST_F(CommunicatorTest, LeavesItsInputAlone) {
  const at::Tensor ones = at::ones({3});
  communicator_.Mean(ones);
  EXPECT_TRUE(ones.equal(at::ones({3})));
}

// Gloo alone would add these bytes up and say nothing.
DIST_TEST(Checker, SeesRanksThatDisagreeOnADtype,
          lockstep::World(2).NoGroup().FailsWith(
              lockstep::FailureKind::kCollectiveMismatch,
              {"int32[3]", "communicator.cc:"})) {
  Communicator communicator;
  communicator.Barrier();
  communicator.Mean(
      at::ones({3}, communicator.rank() == 0 ? at::kFloat : at::kInt));
}

}  // namespace
}  // namespace example
