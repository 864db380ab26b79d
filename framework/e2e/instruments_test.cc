// Tests sanitizers and code coverage in ranks.

#include <filesystem>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;

class Instruments : public EachStartMethod {};

LOCKSTEP_FOR_EACH_START_METHOD(Instruments);

testing::Matcher<const Outcome&> Reports(const std::string& words) {
  return AllOf(FailsWith({"sanitizer"}),
               Says("rank 1 got a sanitizer's report"), Says(words));
}

TEST_P(Instruments, FindNothingInACleanTest) {
  EXPECT_THAT(RunCases("address_subject", "*.Clean"), Passes());
  EXPECT_THAT(RunCases("thread_subject", "*.Clean"), Passes());
}

TEST_P(Instruments, AReportFailsTheTest) {
  EXPECT_THAT(RunCases("address_subject", "*.Overflow"),
              Reports("signed integer overflow"));
  EXPECT_THAT(RunCases("address_subject", "*.OutOfBounds"),
              Reports("heap-buffer-overflow"));
  EXPECT_THAT(RunCases("address_subject", "*.Leak"), Reports("leaked"));
  EXPECT_THAT(RunCases("thread_subject", "*.Race"), Reports("data race"));
}

TEST_P(Instruments, AnExpectedDeathExcusesNoReport) {
  for (const char* name : {"*AndKill", "*AndExit", "*AndAbort"}) {
    EXPECT_THAT(RunCases("address_subject", name),
                Reports("signed integer overflow"));
  }
}

TEST_P(Instruments, ADeathTestMayDieOfAReport) {
  EXPECT_THAT(RunCases("address_subject", "*.InADeathTest"), Passes());
}

TEST_P(Instruments, CoverageCountsWhatRanksRan) {
  const internal::PrivateDir dir = NewDir();
  const auto counts = [&](const std::string& filter) {
    const std::filesystem::path file =
        dir.path() / "instrumented_subject.pic.gcda";
    std::filesystem::remove(file);
    RunCases("coverage_subject", filter, {},
             {{"GCOV_PREFIX", dir.path()}, {"GCOV_PREFIX_STRIP", "99"}});
    return RunProgram(
        XmlLint().replace_filename("x86_64-conda-linux-gnu-gcov-dump"),
        {"-l", file});
  };
  // The supervisor is one run, and each rank another.
  EXPECT_THAT(counts("*.Clean"), Says("runs=3"));
}

}  // namespace
}  // namespace lockstep::e2e
