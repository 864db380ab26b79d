// Merges reports that a real test program wrote.

#include <filesystem>
#include <fstream>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Not;

class Merge : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists("/usr/bin/python3"))
      GTEST_SKIP() << "needs /usr/bin/python3";
  }

  fs::path At(const std::string& path) const { return dir_.path() / path; }

  void Report(const std::string& folder, const std::string& filter,
              Variables variables = {}) const {
    variables.insert({{"XML_OUTPUT_FILE", At(folder) / "test.xml"},
                      {"LOCKSTEP_GPU_LOCK", "off"}});
    RunProgram("runner_subject", {"--gtest_filter=" + filter}, variables);
  }

  static Outcome Of(const Arguments& arguments) {
    return RunProgram("tools/merge_reports.py", arguments,
                      {{"PATH", "/usr/bin"}});
  }

 private:
  const internal::PrivateDir dir_ = NewDir();
};

TEST_F(Merge, ListsTheTestsThatRanInNoJob) {
  Report("cpu/pkg/a_test", "Needs.Gpus:Needs.Nothing:Needs.Data");
  Report("gpu/pkg/a_test/shard_1_of_2", "Needs.Gpus", {{"GPUS", "a"}});
  EXPECT_THAT(Of({At("cpu"), At("gpu"), "--output", At("all.xml")}),
              AllOf(Exited(1), Says("2 passed, 0 failed, 2 ran in no job"),
                    Says("gpu: needs 4 GPUs, found 1 (as described)\n    "
                         "pkg/a_test Needs.Gpus/4ranks\n"),
                    Says("cpu: needs the \"big\" data"), Not(Says("1ranks"))));
  EXPECT_EQ(XPath(At("all.xml"), "concat(/*/@tests, ' ', count(//skipped))"),
            "4 2");
  EXPECT_THAT(
      Of({At("cpu"), "--allow=*/4ranks", At("gpu"), "--allow=Needs.Data"}),
      Exited(0));
}

TEST_F(Merge, CountsNoTestThatWasLeftOutOrThatAnEnvironmentSkipped) {
  Report("cpu", "Needs.Gpus/4ranks", {{"LOCKSTEP_SELECT", "-gpus"}});
  Report("gpu", "Needs.AGpuPlainly",
         {{"GPUS", "a"}, {"TROUBLE", "environment"}});
  EXPECT_THAT(Of({At("cpu"), At("gpu")}),
              AllOf(Exited(1), Says("0 passed, 0 failed, 2 ran in no job")));
}

TEST_F(Merge, TakesNoListingForARun) {
  RunProgram(
      "runner_subject",
      {"--gtest_list_tests", "--gtest_output=xml:" + At("list.xml").native()});
  EXPECT_THAT(Of({At("list.xml")}), AllOf(Exited(1), Says("\n0 passed")));
}

TEST_F(Merge, TellsTargetsApart) {
  Report("cpu/a_test", "Needs.Gpus/1ranks");
  Report("gpu/b_test", "Needs.Gpus/1ranks", {{"GPUS", "a"}});
  EXPECT_THAT(Of({At("cpu"), At("gpu")}),
              AllOf(Exited(1), Says("a_test Needs.Gpus/1ranks")));
  EXPECT_THAT(Of({At("cpu/a_test/test.xml"), At("gpu/b_test/test.xml")}),
              Exited(0));
}

TEST_F(Merge, LetsNoPassHideAFailure) {
  Report("good", "Reused.Case/2");
  Report("bad", "Reused.Case/2/2ranks", {{"TROUBLE", "failure"}});
  EXPECT_THAT(Of({At("good"), At("bad"), "-o", At("all.xml")}),
              AllOf(Exited(1), Says("bad: Reused.Case/2/2ranks"),
                    Says("1 passed, 1 failed")));
  EXPECT_EQ(XPath(At("all.xml"), "count(//failure)"), "1");
}

TEST_F(Merge, FollowsLinksAndEndsTheirLoops) {
  Report("job/good", "Needs.Nothing");
  Report("elsewhere", "Reused.Case/2/2ranks", {{"TROUBLE", "failure"}});
  fs::create_directory_symlink(At("elsewhere"), At("job/linked"));
  fs::create_directory_symlink(At("job"), At("job/good/loop"));
  EXPECT_THAT(Of({At("job")}),
              AllOf(Exited(1), Says("linked Reused.Case/2/2ranks"),
                    Says("1 passed, 1 failed")));
  fs::remove_all(At("elsewhere"));
  EXPECT_THAT(Of({At("job")}), AllOf(Exited(2), Says("leads nowhere")));
}

TEST_F(Merge, SeesWhatOtherToolsCallAFailureOrNoRun) {
  Report("job/good", "Needs.Nothing");
  const std::string pass = "<testcase name='a' time='1'/>";
  for (const auto& [xml, count] : Variables{
           {"<testsuite><error/>" + pass + "</testsuite>", "1 failed"},
           {"<testsuites><failure/></testsuites>", "1 failed"},
           {"<testsuite errors='1'>" + pass + "</testsuite>", "1 failed"},
           {"<testsuite xmlns='urn:a'><testcase><failure/></testcase>"
            "</testsuite>",
            "1 failed"},
           {"<testsuites><testcase status='FAIL'/></testsuites>", "1 failed"},
           {"<testsuite><testcase status='disabled' time='0'/></testsuite>",
            "1 ran in no job"},
           {"<testsuite><testcase status='run' result='skipped'/></testsuite>",
            "1 ran in no job"}}) {
    std::ofstream(At("job/other.xml")) << xml;
    EXPECT_THAT(Of({At("job"), "-o", At("all.xml")}),
                AllOf(Exited(1), Says(count)))
        << xml;
    EXPECT_THAT(Of({At("all.xml")}), AllOf(Exited(1), Says(count))) << xml;
  }
  std::ofstream(At("job/other.xml")) << "<checkstyle><error/></checkstyle>";
  EXPECT_THAT(Of({At("job")}), Exited(0));
}

TEST_F(Merge, TellsTheProgramsInOneFolderApart) {
  Report("job", "Needs.Gpus/1ranks");
  fs::rename(At("job/test.xml"), At("job/a_test.xml"));
  Report("job", "Needs.Gpus/1ranks", {{"GPUS", "a"}});
  fs::rename(At("job/test.xml"), At("job/b_test.xml"));
  EXPECT_THAT(Of({At("job")}),
              AllOf(Exited(1), Says("a_test Needs.Gpus/1ranks")));
}

TEST_F(Merge, MissesAnExpectedTargetWithoutAReport) {
  for (const char* target : {"top_test", "pkg/pkg", "pkg/a_test/run_1_of_2"})
    Report(std::string("job/") + target, "Needs.Nothing");
  const auto expecting = [&](const std::string& list) {
    std::ofstream(At("targets.txt")) << list;
    return Of({At("job"), "--expect", At("targets.txt")});
  };
  EXPECT_THAT(expecting("\xEF\xBB\xBF//:top_test\r\n\r\n# A comment\r\n"
                        " @@//pkg:a_test \r\n//pkg\r\n./pkg/a_test/"),
              Exited(0));
  EXPECT_THAT(
      expecting("//pkg:a_test\n//pkg:b_test\n"),
      AllOf(Exited(1), Says("none has a report of this target\n    pkg/b_test"),
            Not(Says("a_test"))));
  // That is what a `bazel query` that fails leaves behind.
  EXPECT_THAT(expecting(""), AllOf(Exited(2), Says("names no target")));
}

TEST_F(Merge, MissesAShardOrAProgramOfWhichNoTestIsKnown) {
  Report("job/a_test/shard_1_of_2", "Needs.Nothing");
  EXPECT_THAT(Of({At("job")}), AllOf(Exited(1), Says("of all shards")));
  Report("job/a_test/shard_2_of_2", "No.SuchTest");
  // The second run must not take the output of the first for a report.
  for (int run = 0; run < 2; ++run) {
    EXPECT_THAT(Of({At("job"), "-o", At("job/all.xml")}),
                AllOf(Exited(0), Says("1 passed")));
  }
  Report("job/b_test", "No.SuchTest");
  EXPECT_THAT(Of({At("job")}), AllOf(Exited(1), Says("no test\n    b_test")));
}

TEST_F(Merge, RefusesAJobWithoutAWholeReport) {
  Report("good", "Needs.Nothing");
  fs::create_directory(At("empty"));
  std::ofstream(At("cut.xml")) << "<testsuites><testsuite";
  for (const char* job : {"empty", "cut.xml", "missing"})
    EXPECT_THAT(Of({At("good"), At(job)}),
                AllOf(Exited(2), Says(At(job)), Not(Says("Traceback"))));
}

}  // namespace
}  // namespace lockstep::e2e
