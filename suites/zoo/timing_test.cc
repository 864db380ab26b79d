// The bugs that pass a plain run, and that exploration finds.

#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/time/clock.h"
#include "suites/zoo/zoo.h"

namespace lockstep::zoo {
namespace {

World Explored(int size) { return World(size).Explore(20); }

// Simulates work that takes far longer than writing a small file, and so hides
// each race.
void Evaluate() { absl::SleepFor(absl::Milliseconds(30)); }

// Returns 0 if the file does not exist.
int ReadStep(const std::filesystem::path& path) {
  int step = 0;
  std::ifstream(path) >> step;
  return step;
}

// pytorch/pytorch#196591
EXHIBIT(CheckpointReadBeforeItIsWritten, Explored(2), kAssertion,
        "rank 1 failed") {
  const auto checkpoint = SharedDir() / "checkpoint";
  for (int step = 1; step <= 2; ++step) Sum(at::ones({4}));
  if (Rank() == 0) std::ofstream(checkpoint) << 2;
  if (!Buggy()) Group()->barrier()->wait();
  Evaluate();
  EXPECT_EQ(ReadStep(checkpoint), 2);
}

EXHIBIT(CheckpointDeletedWhileItIsNeeded, Explored(3), kAssertion,
        "it was gone") {
  const auto checkpoint = SharedDir() / "temporary";
  if (Rank() == 0) std::ofstream(checkpoint) << 7;
  Group()->barrier()->wait();
  EXPECT_EQ(ReadStep(checkpoint), 7) << "it was gone";
  if (!Buggy()) Group()->barrier()->wait();
  Evaluate();
  if (Rank() == 0) std::filesystem::remove(checkpoint);
}

World WithRecvAnysource() {
  return Explored(3).FailsOn(AnyNccl(), FailureKind::kException,
                             {"does not support recvAnysource"});
}

EXHIBIT_BY_BACKEND(ResultsTakenInTheOrderOfArrival,
                   WithRecvAnysource().FailsWith(FailureKind::kAssertion,
                                                 {"rank 0 failed"}),
                   WithRecvAnysource()) {
  if (Rank() != 0) {
    // The last rank has one extra batch.
    if (Rank() == 2) Evaluate();
    Tensors result = {at::full({1}, Rank())};
    Group()->send(result, 0, 0)->wait();
    return;
  }
  std::vector<int64_t> by_rank(WorldSize());
  for (int arrival = 1; arrival < WorldSize(); ++arrival) {
    Tensors result = {at::full({1}, 0)};
    const WorkPtr work = Group()->recvAnysource(result, 0);
    work->wait();
    by_rank[Buggy() ? arrival : work->sourceRank()] = result[0].item<int64_t>();
  }
  EXPECT_THAT(by_rank, testing::ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace lockstep::zoo
