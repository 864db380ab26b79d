#include "lockstep/harness/internal/common/flags.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline harness {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

struct Parsed {
  absl::StatusOr<Flags> flags;
  Words rest;
};

Parsed Parse(Words words,
             const std::map<std::string, std::string>& variables = {}) {
  std::vector<char*> arguments(words.size());
  std::ranges::transform(words, arguments.begin(),
                         [](std::string& word) { return word.data(); });
  absl::StatusOr<Flags> flags = ParseFlags(arguments, [&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  });
  return {std::move(flags), {arguments.begin(), arguments.end()}};
}

Flags Read(Words words) { return Parse(std::move(words)).flags.value(); }

TEST(Flags, AreReadAsPeopleTypeThem) {
  for (const Words& words : {Words{"--lockstep_seed=42"},
                             {"--lockstep_seed", "42"},
                             {"-lockstep-seed=0x2A"},
                             {" --Lockstep_Seed = 42 "}}) {
    EXPECT_EQ(Read(words).seed, 42) << words[0];
  }
  EXPECT_EQ(Read({"--lockstep_start=SPAWN"}).start, RankStart::kSpawn);
  EXPECT_EQ(Read({"--lockstep_start=fork-server"}).start, RankStart::kFork);
  EXPECT_EQ(Read({"--lockstep_output_dir=A b=c"}).output_dir, "A b=c");
}

TEST(Flags, ABackendIsNamedAsInACaseAndKeptForARerun) {
  for (const std::string name : {"nccl_on_cpu", "NCCL-on-CPU", " NcclOnCpu"}) {
    const Flags flags = Read({"--lockstep_backend=" + name});
    EXPECT_EQ(flags.backend, Backend::kNcclOnCpu) << name;
    EXPECT_THAT(FlagsToRerun(flags),
                testing::Contains("--lockstep_backend=nccl_on_cpu"));
  }
  EXPECT_EQ(Read({"--lockstep_backend=nccl"}).backend, Backend::kNccl);
  EXPECT_THAT(Parse({"--lockstep_backend=mpi"}).flags.status().message(),
              HasSubstr("nccl_on_cpu or nccl_one_gpu"));
}

TEST(Flags, ASwitchTakesAnyYesOrNo) {
  for (const std::string yes : {"", "=1", "=true", "=YES", "=On", "= y"}) {
    EXPECT_TRUE(Read({"--lockstep_standalone" + yes}).standalone) << yes;
  }
  for (const Words& no : {Words{"--lockstep_standalone=0"},
                          {"--lockstep_standalone=Off"},
                          {"--lockstep_standalone", "false"},
                          {"--nolockstep_standalone"}}) {
    EXPECT_FALSE(Parse(no, {{"LOCKSTEP_STANDALONE", "1"}}).flags->standalone);
  }
}

TEST(Flags, ATimeoutTakesCommonUnits) {
  for (const std::string text :
       {"90", "90s", "90 sec", "1.5m", "1.5 MIN", "1m30s", "90000ms",
        "90 seconds", "1.5mins", "1 minute 30 secs", "0.025 hours"}) {
    const absl::StatusOr<Flags> flags =
        Parse({"--lockstep_timeout=" + text}).flags;
    ASSERT_TRUE(flags.ok()) << flags.status();
    EXPECT_EQ(flags->timeout, absl::Seconds(90)) << text;
  }
  EXPECT_EQ(Read({"--lockstep_timeout=inf"}).timeout, absl::InfiniteDuration());
}

TEST(Flags, WinOverVariablesOfWhichEmptyOnesAreUnset) {
  EXPECT_EQ(Parse({}, {{"LOCKSTEP_SEED", " 5\n"}}).flags->seed, 5);
  EXPECT_EQ(Parse({"--lockstep_seed=6"}, {{"LOCKSTEP_SEED", "5"}}).flags->seed,
            6);
  EXPECT_EQ(Parse({}, {{"LOCKSTEP_SEED", " "}}).flags->seed, 1234);
}

TEST(Flags, LeaveOtherArgumentsInOrder) {
  EXPECT_THAT(Parse({"lockstep_test", "--lockstep_live_output", "file", "",
                     "--lockstep_seed", "1", "-x", "--", "--lockstep_seed=x"})
                  .rest,
              ElementsAre("lockstep_test", "file", "", "-x", "--",
                          "--lockstep_seed=x"));
}

TEST(Flags, ABadOneIsNamed) {
  for (const std::string flag :
       {"--lockstep_seed", "--lockstep_seed=-1", "--lockstep_seed=1.5",
        "--lockstep_seed=18446744073709551616", "--lockstep_timeout=0",
        "--lockstep_timeout=-1s", "--lockstep_timeout=soon",
        "--lockstep_standalone=maybe", "--lockstep_standalone=",
        "--lockstep_output_dir=", "--nolockstep_seed", "--lockstep_"}) {
    EXPECT_THAT(Parse({flag}).flags.status().message(),
                HasSubstr(flag.substr(0, flag.find('='))));
  }
}

TEST(Flags, ThoseToRerunReadBackTheSame) {
  const Flags flags =
      Read(FlagsToRerun({.seed = UINT64_MAX,
                         .start = RankStart::kSpawn,
                         .standalone = true,
                         .batch = false,
                         .timeout = absl::Milliseconds(3'723'500)}));
  EXPECT_EQ(flags.seed, UINT64_MAX);
  EXPECT_EQ(flags.start, RankStart::kSpawn);
  EXPECT_TRUE(flags.standalone);
  EXPECT_FALSE(flags.batch);
  EXPECT_EQ(flags.timeout, absl::Milliseconds(3'723'500));
}

}  // namespace
}  // namespace lockstep::internal::inline harness
