#include "lockstep/internal/base/text.h"

#include <iconv.h>

#include <cstdio>
#include <random>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline base {
namespace {

std::string RandomText(std::mt19937& random, std::string_view alphabet) {
  std::string text(random() % 8, '\0');
  for (char& byte : text) byte = alphabet[random() % alphabet.size()];
  return text;
}

bool IsUtf8(std::string text) {
  iconv_t converter = iconv_open("UTF-16LE", "UTF-8");
  const absl::Cleanup close = [&] { iconv_close(converter); };
  std::string wide(2 * text.size(), '\0');
  char* in = text.data();
  char* out = wide.data();
  size_t in_left = text.size();
  size_t out_left = wide.size();
  return iconv(converter, &in, &in_left, &out, &out_left) == 0;
}

TEST(NameRanks, JoinsRuns) {
  EXPECT_EQ(NameRanks({1, 1}), "rank 1");
  EXPECT_EQ(NameRanks({3, 0, 2}), "ranks 0,2-3");
  EXPECT_EQ(NameRanks({0, 1, 2, 4, 6, 7, 8}), "ranks 0-2,4,6-8");
}

TEST(Printable, KeepsTextAndEscapesTheRest) {
  EXPECT_EQ(Printable("a\tb\r\né€😀"), "a\tb\né€😀");
  EXPECT_EQ(Printable("\x1b[0m\r"), "\\x1b[0m\\x0d");
  EXPECT_EQ(Printable("\xef\xbf\xbf"), "\\xef\\xbf\\xbf") << "not in XML";
}

TEST(Printable, AlwaysGivesUtf8ThatItWouldLeaveAlone) {
  ASSERT_FALSE(IsUtf8("\xed\xa0\x80"));
  std::mt19937 random(1);
  for (int round = 0; round < 30'000; ++round) {
    // The bytes at the edges of UTF-8's ranges.
    const std::string text = Printable(RandomText(
        random, "a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5"));
    ASSERT_TRUE(IsUtf8(text)) << testing::PrintToString(text);
    ASSERT_EQ(Printable(text), text);
  }
}

TEST(CutMiddle, KeepsBothEndsAndCountsTheRest) {
  EXPECT_EQ(CutMiddle("abcd", 4), "abcd");
  EXPECT_EQ(CutMiddle("abcdefg", 4), "ab\n[3 bytes cut: the limit is 4]\nfg");
}

TEST(PrefixLines, EndsEveryLine) {
  EXPECT_EQ(PrefixLines("", "> "), "");
  EXPECT_EQ(PrefixLines("a\n\nb", "> "), "> a\n> \n> b\n");
  EXPECT_EQ(PrefixLines("a\n", "> "), "> a\n");
}

TEST(ShellQuote, LeavesPlainWordsAlone) {
  EXPECT_EQ(ShellQuote("--test_filter=A.B/2ranks"), "--test_filter=A.B/2ranks");
}

TEST(ShellQuote, GivesWordsThatTheShellReadsBack) {
  std::mt19937 random(1);
  std::string command = "printf '<%s>'";
  std::string expected;
  for (int i = 0; i < 500; ++i) {
    const std::string word = RandomText(random, "a='\"\\$* \n~#{,}");
    command += " " + ShellQuote(word);
    expected += "<" + word + ">";
  }
  FILE* shell =
      popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string printed(2 * expected.size(), '\0');
  printed.resize(std::fread(printed.data(), 1, printed.size(), shell));
  EXPECT_EQ(pclose(shell), 0);
  EXPECT_EQ(printed, expected);
}

}  // namespace
}  // namespace lockstep::internal::inline base
