// What a rank can ask and do, tried from inside ranks.

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>

#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::SizeIs;

// Returns the distinct values that the ranks pass. Call it only once in a test.
std::set<std::string> Distinct(const std::string& value) {
  std::ofstream(SharedDir() / std::to_string(Rank())) << value;
  Sync();
  std::set<std::string> values;
  for (const fs::directory_entry& entry : fs::directory_iterator(SharedDir())) {
    std::string line;
    std::getline(std::ifstream(entry.path()), line);
    values.insert(line);
  }
  return values;
}

DIST_TEST(Rank, IsAProcessOfItsOwn, World(1, 3, 200)) {
  EXPECT_THAT(Distinct(std::to_string(getpid())), SizeIs(WorldSize()));
}

DIST_TEST(Exchange, BringsBytesOfAnySizeFromASubgroup, World(4)) {
  const auto bytes_of = [](int rank) {
    return std::string(size_t{1'000'000} * rank, static_cast<char>(rank - 1));
  };
  const int first = Rank() % 2;
  for (int round = 0; round <= first; ++round) {
    EXPECT_TRUE(
        internal::Exchange("A()", {first, first + 2}, bytes_of(Rank())) ==
        std::vector({bytes_of(first), bytes_of(first + 2)}));
  }
  Sync();
}

DIST_TEST(Rank, IsTheSameInEveryThread, World(2)) {
  std::thread([rank = Rank()] {
    EXPECT_EQ(Rank(), rank);
    EXPECT_THAT(Distinct(std::to_string(Rank())),
                testing::ElementsAre("0", "1"));
  }).join();
}

int touched = 0;

TEST(Fresh, APlainTestChangesNothingForRanks) {
  ++touched;
  EXPECT_FALSE(InRank());
}

DIST_TEST(Fresh, NorDoesAnEarlierRank, World(1, 2)) {
  EXPECT_EQ(touched++, 0);
  // ThreadSanitizer starts a thread of its own in every fork.
  EXPECT_LE(internal::ThreadCount(),
            ThisMachine().sanitizers.contains(Sanitizer::kThread) ? 2 : 1);
  EXPECT_TRUE(fs::is_empty(SharedDir()));
  Sync();
  std::ofstream(SharedDir() / "left") << "over";
}

DIST_TEST(Sync, LetsNoRankAhead, World(4)) {
  for (int round = 1; round <= 50; ++round) {
    std::ofstream(SharedDir() / "counter", std::ios::app) << 'x';
    Sync();
    ASSERT_EQ(fs::file_size(SharedDir() / "counter"), round * WorldSize());
    Sync();
  }
}

DIST_TEST(Sync, IsRefusedInAForkOfARank, World(1)) {
  const auto sync = []() noexcept { Sync(); };
  EXPECT_DEATH(sync(), "in a process that a rank forked");
}

DIST_TEST(Port, IsEqualOnAllRanksInWhateverOrderTheyAsk, World(3)) {
  Port(Rank());
  std::set<int> ports = {std::stoi(std::getenv("MASTER_PORT"))};
  std::string all = std::getenv("MASTER_PORT");
  for (int i = 0; i < kMaxPorts; ++i) {
    ports.insert(Port(i));
    all += " " + std::to_string(Port(i));
  }
  EXPECT_THAT(ports, SizeIs(kMaxPorts + 1));
  EXPECT_THAT(Distinct(all), SizeIs(1));
  EXPECT_THROW(Port(-1), std::out_of_range);
  EXPECT_THROW(Port(kMaxPorts), std::out_of_range);
}

DIST_TEST(Seed, StartsRandOnEveryRank, World(2)) {
  const int first = std::rand();  // NOLINT: the generator under test
  std::srand(Seed());
  EXPECT_EQ(first, std::rand());  // NOLINT
}

DIST_TEST(Env, SetsAndOverrides,
          World(2)
              .Env("A", "1")
              .Env("A", "x=\n y")
              .Env("B", "")
              .Env("SLURM_NTASKS", "4")) {
  EXPECT_STREQ(std::getenv("A"), "x=\n y");
  EXPECT_STREQ(std::getenv("B"), "");
  EXPECT_STREQ(std::getenv("SLURM_NTASKS"), "4");
  EXPECT_EQ(std::getenv("LOCAL_RANK"), std::to_string(Rank()));
  EXPECT_STREQ(std::getenv("LOCAL_WORLD_SIZE"), "2");
}

const pid_t kLoadedBy = getpid();

DIST_TEST(Spawn, LoadsTheProgramAgain, World(2).Spawn()) {
  EXPECT_EQ(kLoadedBy, getpid());
}

DIST_TEST(RankDeathTest, EndsOnlyItsOwnChild, World(2)) {
  EXPECT_DEATH(std::abort(), "");
  EXPECT_EXIT(std::exit(3), testing::ExitedWithCode(3), "");
  Sync();
}

}  // namespace
}  // namespace lockstep
