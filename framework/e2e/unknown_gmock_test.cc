// Tests what happens when gMock's registry of live mocks cannot be found.

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::Not;

constexpr char kNote[] = "Lockstep spawns its ranks";

Outcome RunMatching(const std::string& filter, Arguments arguments = {}) {
  arguments.push_back("--gtest_filter=" + filter);
  return RunProgram("unknown_gmock_subject", arguments);
}

TEST(UnknownGmock, RanksAreSpawnedAndTheirMocksChecked) {
  for (const Arguments& flags : {Arguments{}, {"--lockstep_start=fork"}}) {
    EXPECT_THAT(RunMatching("GlobalMock.Met", flags),
                AllOf(Passes(), Says(kNote), Says("version of gMock")));
    EXPECT_THAT(
        RunMatching("GlobalMock.Unmet", flags),
        AllOf(FailsWith({"assertion"}), Says(kNote), Says("never called")));
  }
}

TEST(UnknownGmock, DoesNotMatterToARunThatForksNoRank) {
  const auto passes_quietly = AllOf(Passes(), Not(Says(kNote)));
  EXPECT_THAT(RunMatching("Plain.*"), passes_quietly);
  EXPECT_THAT(RunMatching("Spawned.*"), passes_quietly);
  EXPECT_THAT(RunMatching("GlobalMock.Met", {"--lockstep_start=spawn"}),
              passes_quietly);
}

TEST(UnknownGmock, AForkedWorkerFailsItsTest) {
  EXPECT_THAT(RunMatching("Worker.*"),
              AllOf(Exited(1), Says("forked worker cannot be checked"),
                    Says("Launch by spawn")));
}

}  // namespace
}  // namespace lockstep::e2e
