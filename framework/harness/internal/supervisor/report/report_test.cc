#include "lockstep/harness/internal/supervisor/report/report.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record_builder.h"
#include "lockstep/internal/stacks/stack_text.h"

namespace lockstep::internal::inline report {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;

std::vector<ReportPart> ReportOn(const TestRecordBuilder& builder,
                                 const ReportContext& context = {}) {
  return WriteReport(Judge(builder.record()), context);
}

TEST(WriteReport, HasOnePartForEachCauseAndClosesTheLast) {
  TestRecordBuilder builder(3);
  builder.Fails(1, "two\nlines", 41).Fails(1, "two\nlines", 41);
  builder.Sends(0, ExceptionThrown{"Error", "boom", "raw"})
      .Waits(2)
      .IsStopped();
  builder.Finishes(0);
  const ReportContext context{
      .stacks = {.frames = {{"raw", {{"Step", "step.cc:8"}}}}},
      .outputs = {{}, {.text = "hello\xff"}, {}},
      .rerun = "again"};
  EXPECT_THAT(StacksOf(Judge(builder.record())), ElementsAre("raw"));
  EXPECT_THAT(
      ReportOn(builder, context),
      ElementsAre(
          FieldsAre(
              "a.cc", 41,
              R"([lockstep] assertion: rank 1 failed in the test body (2 times)
  two
  lines)"),
          FieldsAre("", 0,
                    R"([lockstep] exception: rank 0 threw Error in the test body
  boom
    #0 Step  step.cc:8
  as a consequence:
    ranks 0-1: stopped by Lockstep in the test body
    rank 2: stopped by Lockstep in the test body, at Sync()
  output of rank 1:
    [rank 1] hello\xff
  rerun: again)")));
}

TEST(WriteReport, ARanksTextCannotPoseAsACause) {
  const std::string pose = "x\n[lockstep] crash: forged";
  EXPECT_THAT(
      ReportOn(TestRecordBuilder(1).Fails(0, pose), {.outputs = {{pose}}})[0]
          .text,
      Not(HasSubstr("\n[lockstep]")));
}

TEST(WriteReport, ReportsAnUnmetExpectationEvenIfTheVerdictIsAPass) {
  EXPECT_THAT(ReportOn(TestRecordBuilder(1).Leaves(0),
                       {.rerun = "again", .unmet_expectation = "it passed"}),
              ElementsAre(FieldsAre(
                  "", 0, "[lockstep] error: it passed\n  rerun: again")));
}

TEST(WriteReport, SaysWhatItLeavesOut) {
  TestRecordBuilder builder(20);
  for (int line = 1; line <= 60; ++line) builder.Fails(19, "x", line);
  for (int rank = 0; rank < 20; ++rank)
    builder.Fails(rank, std::to_string(rank));
  const std::vector<ReportPart> parts =
      ReportOn(builder, {.outputs = std::vector<OutputExcerpt>(20, {"text"})});
  ASSERT_EQ(parts.size(), 50);
  EXPECT_THAT(parts.front().text, HasSubstr("and 5 more like these"));
  EXPECT_THAT(parts.back().text,
              AllOf(HasSubstr("and 10 more causes"), HasSubstr("[rank 19] "),
                    HasSubstr("output of ranks 7-18: not shown")));
}

TEST(RerunCommand, GoesThroughBazelIfTheRunDid) {
  EXPECT_EQ(RerunCommand({.bazel_target = "//a:b"}, "S.T/2ranks", {"--x=1"}),
            "bazel test //a:b --test_output=errors --test_filter=S.T/2ranks "
            "--test_arg=--x=1");
  EXPECT_EQ(
      RerunCommand({.program = "my dir/test", .cuda = true}, "S.T", {"--x=1"}),
      "'my dir/test' --gtest_filter=S.T --x=1");
}

TEST(RerunCommand, KeepsTheCudaConfiguration) {
  EXPECT_EQ(
      RerunCommand({.bazel_target = "//a", .cuda = true}, "S.T", {}),
      "bazel test //a --test_output=errors --test_filter=S.T --config=cuda");
}

TEST(RerunCommand, KeepsTheProgramsOwnArguments) {
  RerunContext launch{.program = "t",
                      .own_arguments = {"data", "--mode", "a b"}};
  EXPECT_EQ(RerunCommand(launch, "S.T", {}),
            "t --gtest_filter=S.T data --mode 'a b'");
  launch.bazel_target = "//a";
  EXPECT_EQ(RerunCommand(launch, "S.T", {}),
            "bazel test //a --test_output=errors --test_filter=S.T "
            "--test_arg=--mode '--test_arg=a b'");
}

TEST(StackText, StartsAtTheCallThatWaitsForOtherRanks) {
  EXPECT_EQ(StackText({{"poll", "a"},
                       {"lockstep::internal::Barrier", "b"},
                       {"lockstep::Sync", "c"}}),
            "#0 lockstep::Sync  c\n");
}

TEST(StackText, ShowsOnlyTheUsersFrames) {
  EXPECT_EQ(StackText({{"_Unwind_RaiseException", "a"},
                       {"__cxa_throw", "b"},
                       {"Recurse", "r.cc:1"},
                       {"Recurse", "r.cc:1"},
                       {"", "libx.so+0x1"},
                       {"lockstep::internal::CallTestBody", "c"},
                       {"lockstep::internal::RunStep", "d"},
                       {"main", "e"}}),
            "#0 Recurse  r.cc:1 (2 times)\n#2 libx.so+0x1\n");
}

TEST(StackText, KeepsBothEndsOfADeepStack) {
  std::vector<Frame> frames(100);
  for (int i = 0; i < 100; ++i) frames[i] = {"F", std::to_string(i)};
  EXPECT_THAT(StackText(frames),
              AllOf(HasSubstr("#0 F"), HasSubstr("#19 F  19\n...\n#80 F"),
                    HasSubstr("#99 F")));
}

}  // namespace
}  // namespace lockstep::internal::inline report
