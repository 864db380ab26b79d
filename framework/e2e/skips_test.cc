// Tests --lockstep_require, the summary of skips, selection and listing.

#include <string>

#include "lockstep/e2e/subject.h"
#include "nlohmann/json.hpp"

namespace lockstep::e2e {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

Outcome RunNeeds(Arguments arguments, Variables variables = {}) {
  arguments.insert(arguments.begin(), "--gtest_filter=Needs.*");
  variables["LOCKSTEP_GPU_LOCK"] = "off";
  return RunProgram("runner_subject", arguments, variables);
}

TEST(Skips, EndTheRunGroupedByReason) {
  const Outcome outcome = RunNeeds({"--gtest_repeat=2"});
  EXPECT_THAT(outcome, Passes());
  EXPECT_THAT(outcome.output, testing::EndsWith(R"(
Skipped, by reason:
  2 tests: needs 1 GPU, found 0 (as described)
    Needs.AGpuPlainly, Needs.Gpus/1ranks
  1 test: needs 4 GPUs, found 0 (as described)
    Needs.Gpus/4ranks
  1 test: needs a standalone run (--lockstep_standalone)
    Needs.ToBeAlone
  1 test: needs the "big" data\xff
    Needs.Data
  2 tests: not today
    Needs.ToSkip, Needs.ToSkipPlainly
)"));
  EXPECT_THAT(RunNeeds({"--gtest_filter=Needs.Nothing"}),
              Not(Says("by reason")));
}

TEST(Require, FailsWhatWouldSkipForThatRequirement) {
  const Outcome outcome = RunNeeds({"--lockstep_require=gpus"});
  EXPECT_THAT(
      outcome,
      AllOf(FailsWith({"error", "error", "error"}),
            Says("--lockstep_require=gpus forbids: needs 4 GPUs, found 0")));
  EXPECT_THAT(outcome.Failed(),
              ElementsAre("Needs.Gpus/1ranks", "Needs.Gpus/4ranks",
                          "Needs.AGpuPlainly"));
  EXPECT_THAT(RunNeeds({}, {{"LOCKSTEP_REQUIRE", " Predicate:BIG "}}).Failed(),
              ElementsAre("Needs.Data"));
  EXPECT_THAT(RunNeeds({"--lockstep_require=gpus:2"}, {{"GPUS", "ab"}}),
              Passes());
  EXPECT_THAT(RunNeeds({"--lockstep_require=gpsu"}),
              AllOf(FailsWith({"error"}), Not(Says("[ RUN"))));
}

TEST(Require, AllCoversGtestSkipAndLeavesNoSkipInTheXml) {
  const internal::PrivateDir dir = NewDir();
  const std::filesystem::path xml = dir.path() / "report.xml";
  const Outcome outcome =
      RunNeeds({"--lockstep_require=all"}, {{"XML_OUTPUT_FILE", xml}});
  EXPECT_THAT(outcome.Passed(), ElementsAre("Needs.Nothing"));
  EXPECT_THAT(outcome.Skipped(), IsEmpty());
  EXPECT_EQ(XPath(xml, "concat(count(//failure), ' ', count(//skipped))"),
            "7 0");
  EXPECT_THAT(RunNeeds({"--lockstep_require=all,-gpus,-standalone,-predicate"})
                  .Failed(),
              ElementsAre("Needs.ToSkip", "Needs.ToSkipPlainly"));
}

TEST(Require, AllCoversAnEnvironmentsSkip) {
  for (const std::string filter : {"Needs.Nothing", "Needs.ToSkipPlainly"}) {
    const Variables variables = {{"TROUBLE", "environment"}, {"GPUS", "a"}};
    EXPECT_THAT(RunNeeds({"--gtest_filter=" + filter, "--lockstep_require=all"},
                         variables),
                AllOf(FailsWith({"error"}), Says("forbids: no licence")));
  }
}

TEST(Require, SparesTheTestsThatFailFastLeavesOut) {
  EXPECT_THAT(
      RunNeeds({"--lockstep_require=all", "--gtest_fail_fast"}),
      AllOf(FailsWith({"error"}), Says("6 tests: an earlier test failed")));
}

TEST(List, IsNoPassUnderBazelTest) {
  EXPECT_THAT(
      RunNeeds({"--lockstep_list=JSON"}, {{"TEST_TARGET", "//:a_test"}}),
      FailsWith({"error"}));
}

TEST(Select, RunsOnlyTestsWithThoseRequirements) {
  const internal::PrivateDir dir = NewDir();
  const std::filesystem::path xml = dir.path() / "report.xml";
  EXPECT_THAT(
      RunNeeds({"--lockstep_select=standalone", "--lockstep_standalone"},
               {{"XML_OUTPUT_FILE", xml}})
          .Passed(),
      ElementsAre("Needs.ToBeAlone"));
  EXPECT_EQ(XPath(xml, "count(//testcase[@status='notrun'])"), "7");
  EXPECT_THAT(RunNeeds({"--lockstep_select=gpus:2"}).Skipped(),
              ElementsAre("Needs.Gpus/1ranks", "Needs.AGpuPlainly"));
  EXPECT_THAT(
      RunNeeds({"--lockstep_select=-gpus,-standalone,-predicate"}).Skipped(),
      ElementsAre("Needs.ToSkip", "Needs.ToSkipPlainly"));
}

TEST(Select, RunsNoEnvironmentForNoTest) {
  EXPECT_THAT(RunNeeds({"--lockstep_select=rpc"}, {{"TROUBLE", "environment"}}),
              AllOf(Says("[  PASSED  ] 0 tests"), Not(Says("no licence"))));
}

TEST(Select, HidesNoTestThatMakesNoSense) {
  EXPECT_THAT(
      RunNeeds({"--gtest_filter=Senseless.*", "--lockstep_select=gpus"}),
      FailsWith({"error"}));
}

TEST(List, IsJsonWithSizesAndRequirements) {
  const Outcome outcome = RunNeeds(
      {"--gtest_filter=Needs.*:Senseless.*:Leases.All", "--lockstep_list"},
      {{"GPUS", "a"}});
  ASSERT_TRUE(outcome.status.ok());
  std::map<std::string, json> tests;
  const json listing = json::parse(outcome.output);
  for (const json& test : listing["tests"]) tests[test["name"]] = test;
  ASSERT_EQ(tests.size(), 10);
  tests["Needs.Gpus/4ranks"].erase("line");
  EXPECT_EQ(tests["Needs.Gpus/4ranks"], json::parse(R"json({
      "name": "Needs.Gpus/4ranks", "file": "framework/e2e/runner_subject.cc", "ranks": 4,
      "all_gpus": false, "backend": "nccl", "gpus": 4, "error": null, "requirements": [
        {"topic": "gpus", "needs": "4 GPUs", "unmet": "needs 4 GPUs, found 1 (as described)"}]})json"));
  EXPECT_EQ(tests["Needs.Gpus/1ranks"]["requirements"][0]["unmet"], nullptr);
  EXPECT_EQ(tests["Needs.Data"]["requirements"][0]["needs"],
            R"(the "big" data\xff)");
  EXPECT_EQ(tests["Needs.ToSkipPlainly"]["ranks"], 0);
  EXPECT_EQ(tests["Leases.All"]["all_gpus"], true);
  EXPECT_THAT(tests["Senseless.World"]["error"].get<std::string>(),
              testing::HasSubstr("size is 0"));
}

}  // namespace
}  // namespace lockstep::e2e
