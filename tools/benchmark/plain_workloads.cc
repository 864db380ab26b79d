// The tests without LibTorch that the benchmark times.

#include "tools/benchmark/workloads.h"

namespace lockstep::benchmark {
namespace {

WORKLOAD(On256);
DIST_TEST_P(On256, Case, World(256)) { EXPECT_LT(Rank(), WorldSize()); }

WORKLOAD(Fork256);
TEST_P(Fork256, Case) { ForkAndReap(256); }

}  // namespace
}  // namespace lockstep::benchmark
