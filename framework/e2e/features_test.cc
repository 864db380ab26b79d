// Checks that the features of GoogleTest and Bazel still work with Lockstep.

#include <sched.h>

#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "lockstep/e2e/subject.h"
#include "nlohmann/json.hpp"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;

class Features : public EachStartMethod {
 protected:
  Outcome Select(const std::string& filter, const Arguments& arguments = {},
                 Variables variables = {}) {
    std::filesystem::remove(File("journal"));
    variables["JOURNAL"] = File("journal");
    return RunCases("features_subject", filter, arguments, variables);
  }

  std::vector<std::string> Journal() const {
    return absl::StrSplit(ReadFile(File("journal")), '\n', absl::SkipEmpty());
  }

  std::string File(const std::string& name) const { return dir_.path() / name; }

 private:
  const internal::PrivateDir dir_ = NewDir();
};

LOCKSTEP_FOR_EACH_START_METHOD(Features);

TEST_P(Features, AllSetUpRunsInsideTheRank) {
  EXPECT_THAT(Select("Mixed.Distributed"), Passes());
  EXPECT_THAT(
      Journal(),
      ElementsAre("rank0 environment up", "rank0 suite up", "rank0 built",
                  "rank0 up", "rank0 body", "rank0 down", "rank0 destroyed",
                  "rank0 suite down", "rank0 environment down"));
}

TEST_P(Features, APlainTestBesideItHasItsOwnSetUp) {
  EXPECT_THAT(Select("Mixed.*").Passed(),
              ElementsAre("Mixed.Distributed", "Mixed.Plain"));
  std::vector<std::string> journal = Journal();
  std::erase_if(journal, [](const auto& line) { return line[0] == 'r'; });
  EXPECT_THAT(
      journal,
      ElementsAre("supervisor environment up", "supervisor suite up",
                  "supervisor built", "supervisor up", "supervisor body",
                  "supervisor down", "supervisor destroyed",
                  "supervisor suite down", "supervisor environment down"));
}

TEST_P(Features, SetUpThatNeedsARankAffectsOnlyPlainTests) {
  const std::string both = "Mixed.Distributed:Mixed.Plain";
  const Outcome skipped = Select(both, {}, {{"NEED_RANK", "1"}});
  EXPECT_THAT(skipped.Passed(), ElementsAre("Mixed.Distributed"));
  EXPECT_THAT(skipped.Skipped(), ElementsAre("Mixed.Plain"));

  const Outcome failed = Select(both, {}, {{"SUITE_ASKS_FOR_RANK", "1"}});
  EXPECT_THAT(failed.Passed(), ElementsAre("Mixed.Distributed"));
  EXPECT_THAT(failed.Failed(), ElementsAre("Mixed.Plain"));
  EXPECT_THAT(failed, Says("InRank()"));
}

TEST_P(Features, ABrokenEnvironmentFailsTheTestAndIsTornDown) {
  EXPECT_THAT(
      Select("Mixed.Distributed", {}, {{"BREAK_ENVIRONMENT", "1"}}),
      AllOf(FailsWith({"assertion"}), Says("an environment's SetUp()")));
  EXPECT_THAT(Journal(),
              ElementsAre("rank0 environment up", "rank0 environment down"));
}

TEST_P(Features, UsersListenersWatchTheTestInsideTheRank) {
  const Variables listen = {{"LISTEN", "1"}};
  EXPECT_THAT(Select("Mixed.Distributed", {}, listen), Passes());
  EXPECT_THAT(ReadFile(File("journal")),
              AllOf(HasSubstr("rank0 program start\nrank0 environment up\n"
                              "rank0 suite start\nrank0 suite up\n"
                              "rank0 listener start\nrank0 built"),
                    HasSubstr("destroyed\nrank0 listener end\nrank0 suite")));

  EXPECT_THAT(Select("Listened.Leaks", {}, listen),
              AllOf(FailsWith({"assertion"}), Not(Says("output of rank")),
                    Says("rank 1 failed in teardown (a listener's OnTestEnd")));
  EXPECT_THAT(Select("*.AddsItsOwn"), FailsWith({"assertion"}));
  EXPECT_THAT(Select("*.FailsInAHelper", {}, listen), FailsWith({"assertion"}));
  EXPECT_THAT(Journal(), Not(Contains("rank0 went on")));
  EXPECT_THAT(Select("Listened.Throws", {}, listen), FailsWith({"exception"}));
}

TEST_P(Features, WorkThatFailsOnTheDeviceAfterTheBodyFailsTheTest) {
  const Variables failing = {{"GPUS", "1"}, {"FAIL_DEVICE", "1"}};
  EXPECT_THAT(Select("Needs.Gpus/1ranks", {}, failing),
              AllOf(FailsWith({"exception"}), Says("waiting for the GPU")));
}

TEST_P(Features, ListingNamesTheCasesAndRunsNothing) {
  EXPECT_THAT(Select("Sizes.*", {"--gtest_list_tests"}),
              Says("Sizes.\n  Several/2ranks\n  Several/3ranks\n"
                   "  DISABLED_Off\n"));
  EXPECT_THAT(Journal(), IsEmpty());
}

TEST_P(Features, AFilterPicksOneCase) {
  EXPECT_THAT(Select("*/3ranks:-Needs.*").Passed(),
              ElementsAre("Sizes.Several/3ranks"));
  EXPECT_THAT(Journal(), Contains("rank2 of 3"));
}

TEST_P(Features, ATestsOwnNameStandsForAllItsCases) {
  EXPECT_THAT(Select("Sizes.Several").Passed(),
              ElementsAre("Sizes.Several/2ranks", "Sizes.Several/3ranks"));
  EXPECT_THAT(Select("Sizes.*-Sizes.Several").Passed(), IsEmpty());
}

TEST_P(Features, DisabledTestsRunOnlyOnRequest) {
  EXPECT_THAT(Select("*_Off"), Says("1 DISABLED TEST"));
  EXPECT_THAT(Journal(), IsEmpty());
  EXPECT_THAT(Select("*_Off", {"--gtest_also_run_disabled_tests"}), Passes());
  EXPECT_THAT(Journal(), Contains("rank1 enabled"));
}

TEST_P(Features, RepeatsAndShuffles) {
  const Outcome outcome =
      Select("Order.*",
             {"--gtest_repeat=8", "--gtest_shuffle", "--gtest_random_seed=1"});
  EXPECT_THAT(Journal(), Contains("rank1 second").Times(8));
  const std::vector<std::string> order = outcome.Passed();
  ASSERT_EQ(order.size(), 16);
  std::set<std::string> leaders;
  for (size_t i = 0; i < order.size(); i += 2) leaders.insert(order[i]);
  EXPECT_EQ(leaders.size(), 2);
}

TEST_P(Features, FailsFast) {
  EXPECT_THAT(Select("Order.*", {"--gtest_fail_fast"}, {{"FAIL_FIRST", "1"}}),
              FailsWith({"assertion"}));
  EXPECT_THAT(Journal(), Not(Contains(HasSubstr("second"))));
}

TEST_P(Features, EachCaseRunsInOneShard) {
  std::vector<std::string> all;
  for (const char* shard : {"0", "1", "2"}) {
    const std::vector<std::string> passed =
        Select("Sizes.*:Order.*", {},
               {{"GTEST_TOTAL_SHARDS", "3"}, {"GTEST_SHARD_INDEX", shard}})
            .Passed();
    EXPECT_THAT(passed, Not(IsEmpty()));
    all.insert(all.end(), passed.begin(), passed.end());
  }
  EXPECT_THAT(
      all, UnorderedElementsAre("Sizes.Several/2ranks", "Sizes.Several/3ranks",
                                "Order.First", "Order.Second"));
}

TEST_P(Features, EachShardGetsItsShareOfEachSize) {
  std::set<std::string> all;
  for (const char* shard : {"0", "1"}) {
    const std::vector<std::string> passed =
        Select("Dealt.*-*.Plain", {"--gtest_shuffle"},
               {{"GTEST_TOTAL_SHARDS", "2"}, {"GTEST_SHARD_INDEX", shard}})
            .Passed();
    EXPECT_THAT(passed, Contains(EndsWith("/1ranks")).Times(2));
    EXPECT_THAT(passed, Contains(EndsWith("/2ranks")).Times(2));
    all.insert(passed.begin(), passed.end());
  }
  EXPECT_EQ(all.size(), 8);
}

TEST_P(Features, ShardsAreWholeAndEvenUnderOtherFlags) {
  for (const Arguments& flags :
       {Arguments{"--gtest_repeat=2", "--gtest_shuffle"},
        Arguments{"--gtest_also_run_disabled_tests"}}) {
    const std::string filter = "Dealt.*:Sizes.*:Mixed.Plain";
    const std::vector<std::string> whole = Select(filter, flags).Passed();
    std::vector<std::string> all;
    for (const char* shard : {"0", "1", "2"}) {
      const std::vector<std::string> passed =
          Select(filter, flags,
                 {{"GTEST_TOTAL_SHARDS", "3"}, {"GTEST_SHARD_INDEX", shard}})
              .Passed();
      EXPECT_EQ(passed.size() * 3, whole.size());
      all.insert(all.end(), passed.begin(), passed.end());
    }
    EXPECT_THAT(all, testing::UnorderedElementsAreArray(whole));
  }
}

TEST_P(Features, SkippedTestsStartNoProcess) {
  const Variables noting = {{"NOTE_FORKS", "1"}};
  EXPECT_EQ(Select("Needs.Standalone:Needs.Gpus*", {}, noting).Skipped().size(),
            3);
  EXPECT_THAT(Journal(), IsEmpty());

  Select("Order.First", {}, noting);
  const std::vector<std::string> forks = Journal();
  EXPECT_THAT(forks, Contains("supervisor fork"));
  Select("Order.First:Needs.Standalone:Needs.Gpus*", {}, noting);
  EXPECT_THAT(Journal(), testing::UnorderedElementsAreArray(forks));
}

TEST_P(Features, RanksAreBatchJobsUnlessAPolicyWasChosen) {
  for (const auto& [given, in_rank] : {std::pair(SCHED_OTHER, SCHED_BATCH),
                                       std::pair(SCHED_IDLE, SCHED_IDLE)}) {
    Select("Scheduling.*", {}, {{"POLICY", std::to_string(given)}});
    EXPECT_THAT(Journal(),
                AllOf(Contains("rank0 " + std::to_string(in_rank)),
                      Contains("supervisor " + std::to_string(given))));
  }
}

TEST_P(Features, BatchSchedulingCanBeTurnedOff) {
  Select("Scheduling.Policy", {"--lockstep_batch=off"},
         {{"POLICY", std::to_string(SCHED_OTHER)}});
  EXPECT_THAT(Journal(), Contains("rank0 " + std::to_string(SCHED_OTHER)));
}

TEST_P(Features, OneXmlReportHasAllVerdictsAndProperties) {
  const std::string xml = File("report.xml");
  Select("Properties.*:Order.*:Needs.Much", {"--lockstep_seed=77"},
         {{"FAIL_FIRST", "1"}, {"XML_OUTPUT_FILE", xml}});
  EXPECT_EQ(XPath(xml, "count(//testcase)"), "4");
  EXPECT_EQ(XPath(xml, "string(//testcase[failure]/@name)"), "First");
  EXPECT_EQ(XPath(xml, "string(//testcase[skipped]/@name)"), "Much");
  EXPECT_THAT(XPath(xml, "string(//failure)"),
              HasSubstr("[lockstep] assertion: ranks 0-1"));
  EXPECT_EQ(XPath(xml, "string(//property[@name='same']/@value)"), "<&>");
  EXPECT_EQ(XPath(xml, "string(//property[@name='own.rank1']/@value)"), "10");
  EXPECT_EQ(XPath(xml, "string(//property[@name='seed']/@value)"), "77");
  EXPECT_EQ(XPath(xml, "count(//property[starts-with(@name, 'random')])"), "1");
}

TEST_P(Features, RanksWriteNoReportOfTheirOwn) {
  // The output is a directory, so each process that wrote a report would add a
  // file.
  Select("Order.*", {"--gtest_output=xml:" + File("reports/")});
  const std::filesystem::directory_iterator reports(File("reports"));
  EXPECT_EQ(std::distance(begin(reports), end(reports)), 1);
}

TEST_P(Features, ReportsStayValidWhateverRanksPrint) {
  RunCases("failing_subject", "*.OddBytes",
           {"--gtest_output=xml:" + File("x")});
  EXPECT_THAT(XPath(File("x"), "string(//failure)"),
              HasSubstr("[rank 0] ]]> <a>&\"\\xff\\xc3\\x01\\x00 \xc3\xa9"));

  RunCases("failing_subject", "*.OddBytes",
           {"--gtest_output=json:" + File("j")});
  const auto json = nlohmann::json::parse(ReadFile(File("j")));
  EXPECT_EQ(json.at("failures"), 1);
  EXPECT_THAT(json["testsuites"][0]["testsuite"][0]["bytes"].get<std::string>(),
              StartsWith("]]> <a>&\"\\xff"));
}

TEST_P(Features, OutputIsKeptApartAndShownOnlyOnFailure) {
  const Outcome outcome =
      RunCases("failing_subject", "Output.*", {},
               {{"TEST_UNDECLARED_OUTPUTS_DIR", File("outputs")}});
  EXPECT_THAT(outcome,
              AllOf(Says("[rank 1] 1 says 99999\n"), Not(Says("out 1")),
                    Not(Says("1 says 0\n")), Says("rank1.log")));
  EXPECT_EQ(ReadFile(File("outputs/Output.Quiet/rank1.log")), "out 1\nerr 1");

  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(File("outputs/Output.Flood/rank0.log")), '\n',
                     absl::SkipEmpty());
  EXPECT_EQ(lines.size(), 100'000);
  EXPECT_THAT(lines, Each(StartsWith("0 says ")));
}

TEST_P(Features, ALogHasAllRepeatsOfThisRunAndNoEarlierRun) {
  for (const std::string repeats : {"1", "2"}) {
    RunCases(
        "failing_subject", "Output.Quiet",
        {"--lockstep_output_dir=" + File("o"), "--gtest_repeat=" + repeats});
  }
  EXPECT_EQ(ReadFile(File("o/Output.Quiet/rank1.log")),
            "out 1\nerr 1out 1\nerr 1");
}

TEST_P(Features, ALogThatIsLostIsMentionedAlsoOnAPass) {
  std::filesystem::create_directories(File("o/Output.Quiet/rank1.log/taken"));
  EXPECT_THAT(RunCases("failing_subject", "Output.Quiet",
                       {"--lockstep_output_dir=" + File("o")}),
              AllOf(Passes(), Says("the log of rank 1 is incomplete"),
                    Says("Is a directory"), Not(Says("rank 0"))));
}

TEST_P(Features, OutputIsLiveOnRequest) {
  EXPECT_THAT(
      RunCases("failing_subject", "Output.Quiet", {"--lockstep_live_output"}),
      AllOf(Passes(), Says("[rank 0] out 0\n"), Says("[rank 1] err 1\n")));
}

TEST_P(Features, InheritedVariablesDoNotMisleadRanks) {
  const Outcome outcome =
      Select("Inherited.*", {},
             {{"SLURM_NTASKS", "1"},
              {"SLURM_PROCID", "0"},
              {"OMPI_COMM_WORLD_SIZE", "8"},
              {"PMI_RANK", "5"},
              {"TORCHELASTIC_USE_AGENT_STORE", "True"},
              {"GROUP_RANK", "3"},
              {"RANK", "7"},
              {"WORLD_SIZE", "8"},
              {"MASTER_ADDR", "elsewhere"},
              {"TEST_TOTAL_SHARDS", "1"},
              {"GTEST_TOTAL_SHARDS", "1"},
              {"GTEST_SHARD_INDEX", "0"},
              {"XML_OUTPUT_FILE", File("report.xml")},
              {"TEST_PREMATURE_EXIT_FILE", File("premature")},
              {"HARMLESS", "kept"}});
  EXPECT_THAT(outcome, Passes());
  EXPECT_EQ(outcome.Passed().size(), 2);
}

TEST_P(Features, ALongOrMissingTemporaryDirectoryIsPassedOver) {
  const std::string deep = File(std::string(120, 'd'));
  std::filesystem::create_directories(deep);
  EXPECT_THAT(Select("Paths.*", {}, {{"TEST_TMPDIR", deep}}), Passes());
  EXPECT_THAT(Select("Paths.*", {}, {{"TEST_TMPDIR", "/missing"}}), Passes());
}

TEST_P(Features, RanksStartAsAsked) {
  Select("Start.*");
  EXPECT_THAT(Journal(), Contains("rank0 " + GetParam() + "ed"));
}

TEST_P(Features, UsersFlagsAreLeftForThem) {
  const Outcome outcome =
      Select("Start.*", {"--mine=1", "--lockstep_seed", "3"});
  EXPECT_THAT(outcome, AllOf(Passes(), Says("own argument: --mine=1")));
  EXPECT_EQ(outcome.Count("own argument"), 1);
  EXPECT_THAT(Select("Order.First", {"--mine=1"}, {{"FAIL_FIRST", "1"}}),
              SaysLike("rerun: [^\n]* --mine=1\n"));
}

TEST_P(Features, ASkipListsEveryUnmetRequirementAndBuildsNothing) {
  const Outcome outcome =
      Select("Needs.Much:Mixed.Conditional", {}, {{"WINDOWS", "1"}});
  EXPECT_THAT(outcome,
              AllOf(Exited(0), Says("needs 1 GPU, found 0"),
                    Says("needs 2 GPUs, found 0; needs a platform other than "
                         "Windows; needs a standalone run")));
  EXPECT_EQ(outcome.Skipped().size(), 2);
  EXPECT_THAT(Journal(), IsEmpty());
}

TEST_P(Features, TheGpuRequirementFollowsTheWorldSize) {
  const Outcome one = Select("Needs.*Gpus*:*.Conditional", {}, {{"GPUS", "1"}});
  EXPECT_THAT(one.Passed(),
              UnorderedElementsAre("Needs.Gpus/1ranks", "Mixed.Conditional"));
  EXPECT_THAT(one.Skipped(), ElementsAre("Needs.Gpus/2ranks", "Needs.AllGpus"));
  EXPECT_THAT(one, Says("needs 2 GPUs, found 1"));

  EXPECT_THAT(Select("Needs.AllGpus", {}, {{"GPUS", "5"}}), Passes());
  EXPECT_THAT(Journal(), Contains("rank4 of 5"));
}

TEST_P(Features, APredicateIsDecidedOnceInTheSupervisor) {
  EXPECT_EQ(Select("Needs.Predicate*", {"--gtest_repeat=2"}).Passed().size(),
            4);
  EXPECT_THAT(Journal(), Contains(HasSubstr("predicate")).Times(1));
  EXPECT_EQ(Journal().at(0), "supervisor predicate");
}

TEST_P(Features, StandaloneTestsRunOnRequestAndCanFail) {
  EXPECT_EQ(Select("*.Standalone").Skipped().size(), 1);
  const Variables asked = {{"LOCKSTEP_STANDALONE", " Yes "}};
  EXPECT_EQ(Select("*.Standalone", {}, asked).Passed().size(), 1);
  EXPECT_THAT(Select("*.Standalone", {"--lockstep_standalone"},
                     {{"BREAK_ENVIRONMENT", "1"}}),
              FailsWith({"assertion"}));
}

TEST(Spawn, AFailureInARanksMainCounts) {
  EXPECT_THAT(RunProgram("features_subject",
                         {"--gtest_filter=Start.*", "--lockstep_start=spawn"},
                         {{"FAIL_MAIN", "1"}}),
              AllOf(FailsWith({"assertion"}), Says("from main()")));
}

TEST(Threads, BeforeTheFirstTestMakeRanksSpawn) {
  const internal::PrivateDir dir = NewDir();
  const std::string journal = dir.path() / "journal";
  EXPECT_THAT(RunProgram("features_subject", {"--gtest_filter=Start.*"},
                         {{"START_THREAD", "1"}, {"JOURNAL", journal}}),
              AllOf(Passes(), Says("Lockstep spawns its ranks")));
  EXPECT_THAT(ReadFile(journal), HasSubstr("rank0 spawned"));
}

}  // namespace
}  // namespace lockstep::e2e
