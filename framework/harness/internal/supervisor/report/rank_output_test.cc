#include "lockstep/harness/internal/supervisor/report/rank_output.h"

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline report {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

TEST(RankOutput, KeepsTheEndAndSaysHowToGetMore) {
  RankOutput output({});
  output.Append(std::string(RankOutput::kExcerptBytes, 'x'));
  EXPECT_EQ(output.Excerpt().note, "");
  output.Append("end");
  EXPECT_THAT(output.Excerpt(),
              FieldsAre(EndsWith("xend"),
                        "the last 16384 of 16387 bytes; --lockstep_output_dir "
                        "keeps more"));
}

TEST(RankOutput, CutsTheLogAtItsLimitAndStillKeepsTheEnd) {
  const PrivateDir dir = PrivateDir::Make().value();
  RankOutput output({.log = dir.path() / "new/log"});
  const std::string block(RankOutput::kLogBytes / 64, 'x');
  for (int i = 0; i < 66; ++i) output.Append(block);
  output.Append("end");
  EXPECT_THAT(output.Excerpt(),
              FieldsAre(EndsWith("end"), HasSubstr("cut at 64 MiB")));
  EXPECT_THAT(std::filesystem::file_size(dir.path() / "new/log"),
              AllOf(testing::Gt(RankOutput::kLogBytes),
                    testing::Lt(RankOutput::kLogBytes + 100)));
}

TEST(RankOutput, SaysWhyThereIsNoLog) {
  RankOutput output({.log = "/dev/full"});
  output.Append("text");
  EXPECT_THAT(output.Excerpt(), FieldsAre("text", HasSubstr("No space left")));
}

TEST(RankOutput, PrintsWholeLinesLive) {
  RankOutput output({.rank = 3, .live = true});
  testing::internal::CaptureStdout();
  for (const char* piece : {"o", "ne\ntwo\nth", "ree"}) output.Append(piece);
  output.Finish();
  EXPECT_EQ(testing::internal::GetCapturedStdout(),
            "[rank 3] one\n[rank 3] two\n[rank 3] three\n");
}

TEST(LogPath, StaysBelowTheOutputDirectory) {
  EXPECT_EQ(LogPath("/out", "A/B.C/2ranks", 1), "/out/A/B.C/2ranks/rank1.log");
  EXPECT_EQ(LogPath("/out", "/../x", 0), "/out/__/x/rank0.log");
}

}  // namespace
}  // namespace lockstep::internal::inline report
