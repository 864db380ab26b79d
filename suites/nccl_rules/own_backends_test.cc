// NCCL-on-CPU backends that the program makes itself.

#include <stdexcept>

#include "suites/nccl_rules/programs.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"

namespace lockstep::nccl_rules {
namespace {

RULE(AnOwnNcclOnCpuIsChecked, Unconnected(3), kDeadlock,
     "ranks 1-2 will hang on NCCL", "in group \"pair\" of ranks 1-2") {
  if (Rank() == 0) return;
  const int member = 2 - Rank();
  const BackendPtr backend =
      MakeNcclOnCpu(Store(), member, 2, {.name = "pair"});
  Tensors out = {at::full({2}, Rank())};
  Tensors in = {at::full({2}, 0)};
  if (!Faulty()) backend->startCoalescing();
  backend->recv(in, 1 - member, 0);
  const WorkPtr last = backend->send(out, 1 - member, 0);
  (Faulty() ? last : backend->endCoalescing())->wait();
  EXPECT_EQ(First(in[0]), 3 - Rank());
}

DIST_TEST(AnOwnNcclOnCpu, NeedsAStoreAndARankInItsGroup, Unconnected(1)) {
  EXPECT_THROW(MakeNcclOnCpu(Store(), 1, 1), std::invalid_argument);
  EXPECT_THROW(MakeNcclOnCpu(nullptr, 0, 1), std::invalid_argument);
}

RULE(OwnNcclOnCpusShareAStore, Unconnected(2), kDeadlock,
     "in group \"nccl_on_cpu #2\"") {
  const BackendPtr backends[] = {MakeNcclOnCpu(Store(), Rank(), 2),
                                 MakeNcclOnCpu(Store(), Rank(), 2)};
  const int first = Faulty() ? Rank() : 0;
  for (const int i : {first, 1 - first}) backends[i]->barrier()->wait();
}

DIST_TEST(AnOwnNcclOnCpu, CanBeSplit, Unconnected(3)) {
  const BackendPtr part =
      MakeNcclOnCpu(Store(), Rank(), 3)
          ->split(c10::make_intrusive<c10d::PrefixStore>("part", Store()),
                  {0, 2}, nullptr);
  ASSERT_EQ(part == nullptr, Rank() == 1);
  if (!part) return;
  Tensors sum = {at::full({1}, Rank() + 1)};
  part->allreduce(sum)->wait();
  EXPECT_EQ(First(sum[0]), 4);
}

}  // namespace
}  // namespace lockstep::nccl_rules
