// LibTorch and Abseil both define LOG and CHECK. Our headers compile whichever
// came last, and leave a user's LOG and CHECK to those two.

// clang-format off
// NOLINTBEGIN(readability-duplicate-include)
#if defined(ABSEIL_FIRST)
#include "absl/log/check.h"
#include "absl/log/log.h"
#include "c10/util/Logging.h"
#elif defined(LIBTORCH_FIRST)
#include "c10/util/Logging.h"
#include "absl/log/check.h"
#include "absl/log/log.h"
#endif

#include "lockstep/cluster/cluster.h"
#include "lockstep/sharding_fixture.h"
#include "lockstep/launch/launcher.h"
#include "lockstep/launch/shared_tensor.h"
#include "lockstep/launch/snapshot.h"
#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/gather.h"
#include "lockstep/parallel/sharded_checkpoint.h"
#include "lockstep/parallel/tie_weights.h"
#include "lockstep/torch.h"
#include "lockstep/train/tensor_pipe_plugin.h"
#include "lockstep/train/trainer.h"

#include "absl/log/check.h"
#include "absl/log/log.h"
#include "c10/util/Logging.h"
// NOLINTEND(readability-duplicate-include)
// clang-format on

DIST_TEST(Logging, Compiles, lockstep::World(2)) {
  LOG(INFO) << "rank " << lockstep::Rank();
  CHECK(lockstep::InRank());
}
