// Checks that misuse gets a clear error message, and does not hang.

#include <fstream>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;

Outcome Select(const std::string& filter, const Variables& variables = {}) {
  return RunProgram("misuse_subject", {"--gtest_filter=" + filter}, variables);
}

testing::Matcher<const Outcome&> IsRefused(const std::string& words) {
  return AllOf(FailsWith({"error"}), Says(words), Not(Says("[ RUN ")));
}

TEST(Misuse, ABadWorldFailsOnlyItsOwnTest) {
  for (const auto& [name, words] : Variables{
           {"World.Empty", "the world size is 0, and must be from 1 to 1024"},
           {"World.Negative", "the world size is -1"},
           {"World.Huge", "the world size is 1025"},
           {"World.BadVersion", "\"new\" is not a LibTorch version"},
           {"World.PredicateThrows", "no luck"},
           {"Twice.Declared", "the test has two worlds"},
           {"LateMany.Test", "must be registered before lockstep::Init()"}}) {
    const Outcome outcome = Select(name + ":World.Fine");
    EXPECT_THAT(outcome, AllOf(FailsWith({"error"}), Says(words)));
    EXPECT_THAT(outcome.Passed(), ElementsAre("World.Fine"));
  }
}

TEST(Misuse, AFixtureThatWouldEscapeItsDistSuiteIsRefused) {
  for (const auto& [name, words] :
       Variables{{"Alias.*", "Alias is another name of Base"},
                 {"Derived.Escapes", "DIST_SUITE(Derived, "},
                 {"Derived.WithACondition", "Derived derives from Base"},
                 {"Deeper.*", "Deeper derives from Base"},
                 {"Typed/0.*", "Typed derives from Base"}}) {
    EXPECT_THAT(Select(name), AllOf(FailsWith({"error"}), Says(words)));
  }
  EXPECT_THAT(Select("Base.*:*.Runs"), Passes());
}

TEST(Misuse, ATestWithOneCaseMayBeRegisteredLate) {
  EXPECT_THAT(Select("LateSingle.*"), Passes());
  EXPECT_THAT(Select("LateSingle.*", {{"LOCKSTEP_START", "spawn"}}), Passes());
}

TEST(Misuse, ADeclarationInAHeaderCountsOnce) {
  EXPECT_THAT(Select("Shared.*"), Passes());
}

TEST(Misuse, RankFunctionsSayThatTheyNeedARank) {
  EXPECT_THAT(
      Select("Outside.*"),
      AllOf(FailsWith({}), Says("lockstep::Rank() was called outside a rank"),
            Says("lockstep::Sync() was called outside a rank")));
}

TEST(Misuse, AMainWithoutInitIsRefused) {
  EXPECT_THAT(Select("World.Fine", {{"MISTAKE", "no Init"}}),
              IsRefused("main() did not call lockstep::Init(&argc, argv)"));
}

TEST(Misuse, ASuiteDeclarationThatMatchesNothingIsRefused) {
  EXPECT_THAT(Select("World.Fine", {{"MISTAKE", "typo"}}),
              IsRefused("DIST_SUITE names LateSingle"));
}

TEST(Misuse, BadFlagsAndVariablesAreRefused) {
  EXPECT_THAT(
      RunProgram("misuse_subject", {"--lockstep_sed=1"}),
      AllOf(IsRefused("unknown flag --lockstep_sed"), Says("--lockstep_seed")));
  EXPECT_THAT(RunProgram("misuse_subject", {"--lockstep_start=thread"}),
              IsRefused("--lockstep_start is \"thread\", and must be fork or"));
  EXPECT_THAT(Select("*", {{"LOCKSTEP_SEED", "-1"}}),
              IsRefused("LOCKSTEP_SEED is \"-1\""));
}

TEST(Misuse, AMistypedGuardIsRefused) {
  EXPECT_THAT(Select("World.Fine", {{"LOCKSTEP_REQUIRES", "gpus"}}),
              IsRefused("Did you mean LOCKSTEP_REQUIRE?"));
}

TEST(Misuse, AFlagThatGoogleTestCannotReadIsRefused) {
  const internal::PrivateDir dir = NewDir();
  std::ofstream(dir.path() / "flags") << "--gtest_repet=2\n";
  for (const std::string& flag :
       Arguments{"--gtest_repet=2", "--gtest_repeat=twice", "--gtest-filter=*",
                 "--gtest_flagfile=" + (dir.path() / "flags").native()}) {
    EXPECT_THAT(RunProgram("misuse_subject", {flag}),
                IsRefused("GoogleTest cannot read one of its flags"));
  }
}

TEST(Misuse, AnOutputDirectoryThatCannotBeWrittenIsRefused) {
  // Not even root can write to these.
  for (const std::string dir : {"/proc", "/proc/none", "/dev/null"}) {
    for (const char* name :
         {"LOCKSTEP_OUTPUT_DIR", "TEST_UNDECLARED_OUTPUTS_DIR"}) {
      EXPECT_THAT(Select("World.Fine", {{name, dir}}),
                  IsRefused("cannot write to the output directory " + dir));
    }
  }
}

TEST(Misuse, AProgramWithoutTestsIsRefused) {
  for (const Arguments& arguments : {Arguments(), {"--lockstep_list"}})
    EXPECT_THAT(RunProgram("empty_subject", arguments),
                IsRefused("this program has no tests"));
  EXPECT_THAT(Select("No.SuchTest"), Exited(0));
}

TEST(Misuse, HelpListsOurFlagsAfterGoogleTests) {
  EXPECT_THAT(RunProgram("misuse_subject", {"--help"}),
              AllOf(SaysLike("--gtest_filter.*--lockstep_seed=SEED"),
                    Not(Says("[ RUN "))));
}

}  // namespace
}  // namespace lockstep::e2e
