// The scripts in .ci, in a checkout whose Bazel and linters are stand-ins.

#include <fstream>
#include <string>
#include <vector>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Field;

constexpr char kBazel[] = R"(
for argument; do
  [[ $argument == --build_event_json_file=* ]] && events=${argument#*=}
done
shopt -s nullglob
for report in "$PWD"/*.xml; do
  echo '{"testActionOutput":[{"name":"test.xml","uri":"file://'"$report"'"}]}'
done >"$events"
exit "${BAZEL_STATUS:-0}")";

constexpr char kPass[] = "<testcase/>";

testing::Matcher<const Outcome&> Ends(int code, const std::string& count) {
  return AllOf(
      Field("status", &Outcome::status, internal::ExitStatus::Exited(code)),
      Field("output", &Outcome::output, testing::EndsWith(count + "\n")));
}

class Ci : public testing::TestWithParam<std::string> {
 protected:
  // Runs the script on a report for each of `suites`.
  static Outcome RunOn(const std::vector<std::string>& suites,
                       Variables variables = {}) {
    const internal::PrivateDir dir = NewDir();
    const fs::path& top = dir.path();
    fs::copy(".ci", top / ".ci");
    WriteScript(top / "tools/bazel", kBazel);
    WriteScript(top / "tools/lint/run", "exit ${LINT_STATUS:-0}");
    WriteScript(top / "tools/adoption/run", "exit ${ADOPTION_STATUS:-0}");
    WriteScript(top / "tools/toolchain/install.sh",
                "conda_prefix() { echo .; }");
    fs::create_directory(top / "bin");
    fs::create_symlink(XmlLint(), top / "bin/xmllint");
    for (size_t i = 0; i < suites.size(); ++i) {
      std::ofstream(top / (std::to_string(i) + ".xml"))
          << "<testsuite>" << suites[i] << "</testsuite>";
    }
    variables["PATH"] = "/usr/bin:/bin";
    return RunProgram(top / ".ci" / GetParam(), {}, variables);
  }
};

INSTANTIATE_TEST_SUITE_P(, Ci, testing::Values("run", "full"),
                         [](const auto& script) { return script.param; });

TEST_P(Ci, CountsTheCasesOfAllReports) {
  EXPECT_THAT(RunOn({"<testcase/><testcase><skipped/></testcase>",
                     "<testcase status='notrun'/><testcase/><testcase/>"}),
              Ends(0, "3 passed, 0 failed, 2 skipped"));
}

TEST_P(Ci, CountsAFailedCaseOnce) {
  EXPECT_THAT(
      RunOn({kPass, "<testcase><failure/><failure/><skipped/></testcase>",
             "<testcase><error/></testcase>"}),
      Ends(1, "1 passed, 2 failed, 0 skipped"));
}

TEST_P(Ci, FailsOnAReportThatIsCutOff) {
  EXPECT_THAT(RunOn({kPass, "<testcase"}),
              Ends(1, "1 passed, 1 failed, 0 skipped"));
}

TEST_P(Ci, FailsIfNothingRan) {
  EXPECT_THAT(RunOn({}), Ends(1, "0 passed, 0 failed, 0 skipped"));
}

TEST_P(Ci, KeepsTheStatusOfItsSteps) {
  const std::string count = "1 passed, 0 failed, 0 skipped";
  EXPECT_THAT(RunOn({kPass}, {{"BAZEL_STATUS", "3"}}), Ends(1, count));
  EXPECT_THAT(RunOn({kPass}, {{"LINT_STATUS", "1"}}), Ends(1, count));
  EXPECT_THAT(RunOn({kPass}, {{"ADOPTION_STATUS", "1"}}),
              Ends(GetParam() == "full" ? 1 : 0, count));
}

}  // namespace
}  // namespace lockstep::e2e
