// The benchmark times the compilation of this file and of one_bare_test.cc.

#include <vector>

#include "lockstep/torch.h"

DIST_TEST(AllReduce, SumsOverRanks, lockstep::World(2)) {
  std::vector<at::Tensor> values = {at::ones({4})};
  lockstep::Group()->allreduce(values)->wait();
  EXPECT_THAT(values[0], lockstep::TensorNear(at::full({4}, 2.0)));
}
