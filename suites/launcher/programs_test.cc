// Runs whole programs that use the launcher, and compiles one that must not.

#include <csignal>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using internal::ExitStatus;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string PathOf(const std::string& name) {
  return std::filesystem::absolute("suites/launcher/" + name);
}

// Subject fails a test whose program leaves a process, a file or shared memory.
class Programs : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Programs,
                         testing::Values("spawn", "fork", "forkserver"),
                         [](const auto& method) { return method.param; });

TEST_P(Programs, NeedNoGoogleTestAndPrintEverythingOnce) {
  const Outcome outcome = RunProgram(PathOf("program"), {"sum", GetParam()});
  EXPECT_EQ(outcome.status, ExitStatus::Exited(0));
  // In LibTorch 2.10, Gloo prints a line for each connection.
  const auto not_gloos = [](std::string_view line) {
    return !line.starts_with("[Gloo]");
  };
  EXPECT_THAT(
      std::vector<std::string>(absl::StrSplit(outcome.output, '\n', not_gloos)),
      testing::UnorderedElementsAre("main goes on", "before", "out 0", "out 1",
                                    "out 2", "err 0", "err 1", "err 2", "sum 6",
                                    ""));
  EXPECT_THAT(outcome.output, testing::StartsWith("main goes on\nbefore\n"));
}

constexpr char kAdvice[] =
    "Add `lockstep::InitLauncher(argc, argv);` as the first line of main()";

TEST_P(Programs, AreToldToHandOverControl) {
  const Outcome outcome =
      RunProgram(PathOf("program"), {"forgetful", GetParam()});
  EXPECT_THAT(outcome, AllOf(Says("parent: main() has not handed control"),
                             Says(kAdvice)));
  EXPECT_EQ(outcome.Count("main goes on"), 1);
}

TEST(ProgramsThatAreExecuted, NeverStartThemselvesOverAndOver) {
  for (const std::string method : {"spawn", "forkserver"}) {
    const Outcome outcome =
        RunProgram(PathOf("program"), {"conditional", method});
    EXPECT_THAT(outcome, SaysLike("parent: [^\n]*Add .lockstep::InitLauncher"));
    EXPECT_LE(outcome.Count("main goes on"), 1 + 3);
  }
}

TEST_P(Programs, LeaveNothingBehindAfterSigkill) {
  Subject subject(PathOf("program"), {"hang", GetParam()});
  subject.AwaitOutput("holding");
  kill(subject.pid(), SIGKILL);
  EXPECT_EQ(subject.Finish(/*orphans=*/1).status, ExitStatus::Killed(SIGKILL));
}

TEST_P(Programs, FailTheTestWhoseWorkerFailsAnAssertion) {
  const auto run = [](const std::string& test, const Arguments& more = {}) {
    Arguments arguments = more;
    arguments.push_back("--gtest_filter=Workers." + test);
    return RunProgram(PathOf("failing_workers"), arguments,
                      {{"METHOD", GetParam()}});
  };
  const auto says_where =
      AllOf(SaysLike("failing_workers.cc:[0-9]+: Failure"),
            Says("In launched rank 1:"), Not(Says("launched rank 0")),
            Says("its own words"));
  EXPECT_THAT(run("FromARank"), AllOf(FailsWith({"assertion"}), says_where));
  EXPECT_THAT(run("FromARank", {"--lockstep_start=spawn"}),
              AllOf(FailsWith({"assertion"}), says_where));
  const Outcome plain = run("FromAPlainTest");
  EXPECT_THAT(plain, AllOf(FailsWith({}), says_where));
  EXPECT_EQ(plain.Count("its own words"), 1);
}

TEST_P(Programs, ThrowForAFailedAssertionWithoutTheHarness) {
  for (const std::string action : {"FAIL", "SKIP", "THROW"}) {
    EXPECT_THAT(
        RunProgram(
            PathOf("failing_workers"), {},
            {{"METHOD", GetParam()}, {"NO_HARNESS", "1"}, {action, "1"}}),
        AllOf(FailsWith({}), SaysLike("rank 1 threw [^\n]*assertion failed"),
              Says("its own words")))
        << action;
  }
}

TEST(Compiler, SaysWhatCannotTravel) {
  // Each error comes after the line of refused_types.inc that caused it.
  std::map<int, std::string> errors;
  int line_number = 0;
  const std::string output = ReadFile(PathOf("refused_types.txt"));
  for (std::string_view line : absl::StrSplit(output, '\n')) {
    if (absl::ConsumePrefix(&line, "suites/launcher/refused_types.inc:")) {
      std::ignore =
          absl::SimpleAtoi(line.substr(0, line.find(':')), &line_number);
    }
    if (absl::StrContains(line, " error: ")) errors.emplace(line_number, line);
  }

  const std::vector<std::string> source =
      absl::StrSplit(ReadFile(PathOf("refused_types.inc")), '\n');
  int cases = 0;
  for (int i = 0; i < std::ssize(source); ++i) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(source[i], ";  // ");
    if (parts.second.empty()) {
      EXPECT_EQ(errors[i + 1], "") << source[i];
    } else {
      EXPECT_THAT(errors[i + 1],
                  AllOf(HasSubstr("Lockstep: "), HasSubstr(parts.second)))
          << source[i];
      ++cases;
    }
  }
  EXPECT_GT(cases, 0);
}

}  // namespace
}  // namespace lockstep::e2e
