#include "lockstep/harness/internal/common/flags.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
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
  absl::StatusOr<Flags> flags = ParseFlags(arguments, variables);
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

TEST(Flags, TakeAnotherSeedInEachOfBazelsRuns) {
  const auto seed = [](Words words, const std::string& run) {
    return Parse(std::move(words), {{"TEST_RANDOM_SEED", run}}).flags->seed;
  };
  EXPECT_EQ(seed({}, "1"), 1234);
  EXPECT_EQ(seed({}, " 3 "), 1236);
  EXPECT_EQ(seed({}, ""), 1234);
  EXPECT_EQ(seed({"--lockstep_seed=1234"}, "3"), 1234);
  EXPECT_EQ(seed({"--lockstep_seed=7"}, "random"), 7);
  EXPECT_EQ(Parse({}, {{"TEST_RANDOM_SEED", "3"}, {"LOCKSTEP_SEED", "7"}})
                .flags->seed,
            7);
  EXPECT_THAT(
      Parse({}, {{"TEST_RANDOM_SEED", "random"}}).flags.status().message(),
      HasSubstr("TEST_RANDOM_SEED is \"random\""));
}

TEST(Flags, ANearMissIsRefusedWithTheLikelyName) {
  for (const std::string flag :
       {"--lockstp_require=gpus", "--lockstep.require", "--lockstep_requires",
        "--lock_step_require=gpus", "--lockstepRequire=gpus",
        "---lockstep_require=gpus", "\u2014lockstep_require",
        "lockstep_require=gpus", "LOCKSTEP_REQUIRE=gpus", "--lcokstep_reqiure",
        "--nolockstp_require", "--lockstp_require:gpus",
        "--lockstp_require gpus"}) {
    EXPECT_THAT(Parse({"program", flag}).flags.status().message(),
                HasSubstr("Did you mean --lockstep_require?"))
        << flag;
  }
  for (const std::string name :
       {"LOCKSTEP_REQUIRES", "LOCKSTP_REQUIRE", "lockstep_require",
        "LOCK_STEP_REQUIRED", "LOCKSTEP-REQUIRE", "LOCKSTEP_REQUIRE ",
        "LOCKSTEP_REQUIRE_GPUS"}) {
    EXPECT_THAT(Parse({}, {{name, "gpus"}}).flags.status().message(),
                HasSubstr("Did you mean LOCKSTEP_REQUIRE?"))
        << name;
  }
}

TEST(Flags, EverySingleTypoInEveryNameIsRefused) {
  int names = 0;
  for (const std::string_view line : absl::StrSplit(FlagHelp(), '\n')) {
    if (!line.starts_with("  --")) continue;
    ++names;
    const std::string name(line.substr(4, line.find('=') - 4));
    for (size_t i = 0; i < name.size(); ++i) {
      std::string swapped = name;
      std::swap(swapped[i], swapped[std::min(i + 1, name.size() - 1)]);
      for (const std::string& typo :
           {std::string(name).erase(i, 1), std::string(name).insert(i, "z"),
            std::string(name).replace(i, 1, "z"), swapped}) {
        if (typo == name) continue;
        EXPECT_THAT(Parse({"--" + typo + "=1"}).flags.status().message(),
                    HasSubstr("Did you mean --" + name + "?"));
        EXPECT_THAT(
            Parse({}, {{absl::AsciiStrToUpper(typo), "1"}})
                .flags.status()
                .message(),
            HasSubstr("Did you mean " + absl::AsciiStrToUpper(name) + "?"));
      }
    }
  }
  EXPECT_GT(names, 20);
}

TEST(Flags, OtherNamesAreLeftAlone) {
  const Words words = {
      "lockstep_list",   "--lock_size=3",  "--lockstep",
      "--step=1",        "--seed=1",       "--gtest_repeat=2",
      "./lockstep_seed", ".lockstep_list", "a/lockstep_seed=1"};
  EXPECT_EQ(Parse(words).rest, words);
  for (const std::string name :
       {"LOCKSTEP_CACHE", "LOCKSTEP_LIBTORCH", "LOCKSTEP_PREFIX",
        "LOCKSTEP_DEBUG_INFO", "LOCKSTEP_INSTALL", "LOCKSTEP_GPU_SUITES",
        "LOCKSTEP_HOME", "LOCKSTEP_ROOT", "LOCKSTEP_DIR", "LOCKSTEP_PATH",
        "LOCKSTEP_TEST", "LOCKSTEP_HOST", "LOCKSTEP_VERSION", "LOCKSTEP_SECRET",
        "LOCKSTEP_RELEASE", "LOCKSTEP_CLUSTER_NAME", "LOCKSTEP"}) {
    EXPECT_TRUE(Parse({}, {{name, "1"}}).flags.ok()) << name;
  }
  EXPECT_TRUE(Parse({}, {{"LOCKSTEP_REQUIRES", ""}}).flags.ok());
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
