// The test of one_test.cc, with only the headers that it would need anyway.

#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

// Like lockstep::Group(), it hides the group's type from the compiler. The
// program links without it, and is never run.
[[gnu::weak]] c10::intrusive_ptr<c10d::ProcessGroup> Group();

TEST(AllReduce, SumsOverRanks) {
  std::vector<at::Tensor> values = {at::ones({4})};
  Group()->allreduce(values)->wait();
  EXPECT_THAT(values[0].allclose(at::full({4}, 2.0)), testing::IsTrue());
}
