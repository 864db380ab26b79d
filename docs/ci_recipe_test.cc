// Runs the script of docs/ci.md, with a stand-in for Bazel and a real test
// program. tools/adoption/run tries it with the real Bazel.

#include <filesystem>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;

constexpr char kBazel[] = R"(
case $1 in
clean) rm -rf bazel-testlogs logs ;;
query) printf '%s\n' //pkg:a_test $OTHER_TARGET ;;
test)
  for word; do
    [[ $word != --test_env=* ]] || export "${word#*=}"
    [[ $word != --config=standalone ]] ||
      export LOCKSTEP_STANDALONE=1 LOCKSTEP_SELECT=standalone
  done
  mkdir -p logs/pkg/a_test && ln -sfn logs bazel-testlogs
  XML_OUTPUT_FILE=logs/pkg/a_test/test.xml LOCKSTEP_GPU_LOCK=off \
    "$PROGRAM" --gtest_filter=Needs.Nothing:Needs.Gpus/1ranks
  ;;
esac)";

class CiRecipe : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists("/usr/bin/python3"))
      GTEST_SKIP() << "needs /usr/bin/python3";
    const std::string page = ReadFile("docs/ci.md");
    const size_t start = page.find('\n', page.find("title=\"ci.sh\""));
    ASSERT_NE(start, std::string::npos);
    WriteScript(project_ / "ci.sh",
                page.substr(start, page.find("```", start) - start));
    WriteScript(dir_.path() / "lockstep/tools/bazel", kBazel);
    fs::copy("tools/merge_reports.py", dir_.path() / "lockstep/tools");
  }

  Outcome Job(const std::string& name, Variables variables = {}) const {
    variables.insert(
        {{"PATH", "/usr/bin:/bin"},
         {"PROGRAM", fs::absolute("framework/e2e/runner_subject")}});
    return RunProgram("/usr/bin/env", {"-C", project_, "./ci.sh", name},
                      variables);
  }

  const internal::PrivateDir dir_ = NewDir();
  const fs::path project_ = dir_.path() / "project";
};

TEST_F(CiRecipe, KeepsTheReportsOfEachJobAndMergesThem) {
  EXPECT_THAT(Job("cpu"), Exited(0));
  EXPECT_THAT(Job("gpu", {{"GPUS", "a"}}), Exited(0));
  EXPECT_THAT(Job("standalone"), Exited(0));
  EXPECT_THAT(Job("merge"),
              AllOf(Exited(0), Says("2 passed, 0 failed, 0 ran in no job")));
  EXPECT_EQ(XPath(project_ / "reports/merged.xml", "count(//testcase)"), "2");
}

TEST_F(CiRecipe, FailsAndKeepsItsReportsIfTheGpusAreMissing) {
  EXPECT_THAT(Job("cpu"), Exited(0));
  EXPECT_THAT(Job("gpu"), Exited(1));
  EXPECT_THAT(Job("standalone"), Exited(0));
  EXPECT_THAT(Job("merge"), AllOf(Exited(1), Says("Failed in reports/gpu")));

  // The next run replaces those reports.
  EXPECT_THAT(Job("gpu", {{"GPUS", "a"}}), Exited(0));
  EXPECT_THAT(Job("merge"), Exited(0));
}

TEST_F(CiRecipe, MissesAJobOrATargetThatDidNotRun) {
  EXPECT_THAT(Job("cpu", {{"OTHER_TARGET", "//pkg:b_test"}}), Exited(0));
  EXPECT_THAT(Job("gpu", {{"GPUS", "a"}}), Exited(0));
  EXPECT_THAT(Job("merge"), AllOf(Exited(2), Says("reports/standalone")));
  EXPECT_THAT(Job("standalone"), Exited(0));
  EXPECT_THAT(Job("merge"), AllOf(Exited(1), Says("pkg/b_test")));
  EXPECT_THAT(Job("gpus"), AllOf(Exited(2), Says("usage")));
}

}  // namespace
}  // namespace lockstep::e2e
