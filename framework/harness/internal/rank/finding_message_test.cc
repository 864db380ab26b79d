#include "lockstep/harness/internal/rank/finding_message.h"

#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline rank {

namespace {

TEST(FindingFor, GivesBackTheFindingWithWhatTheUserAdded) {
  const std::string message =
      FailureMessageFor({Kind::kParity, "a\nb is off", "by much\n"});
  EXPECT_EQ(message, "[lockstep] parity: a\\nb is off\nby much");
  const Finding finding = FindingFor(message + "\nin epoch 2");
  EXPECT_EQ(finding.kind, Kind::kParity);
  EXPECT_EQ(finding.sentence, "a\\nb is off");
  EXPECT_TRUE(finding.whole_sentence);
  EXPECT_EQ(finding.details, "by much\nin epoch 2");
}

TEST(FindingFor, TakesAMessageThatOnlyLooksLikeAFindingForAnAssertion) {
  const Finding finding = FindingFor("[lockstep] crash: forged");
  EXPECT_EQ(finding.kind, Kind::kAssertion);
  EXPECT_EQ(finding.details, "[lockstep] crash: forged");
}

}  // namespace

}  // namespace lockstep::internal::inline rank
