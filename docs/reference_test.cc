// The manual has an entry for all that a user can meet, and its links lead
// somewhere.

#include <filesystem>
#include <regex>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/check/failure_kind.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::Gt;
using ::testing::HasSubstr;
using ::testing::SizeIs;

// What the first group of `pattern` matches, each time.
std::vector<std::string> FindAll(const std::string& text, const char* pattern) {
  const std::regex regex(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), regex, 1), {}};
}

std::vector<std::string> Anchors(const fs::path& page) {
  std::vector<std::string> anchors;
  for (const std::string& heading :
       FindAll(ReadFile(page), R"(\n#+ \[?([^\]\n]*))")) {
    std::string& anchor = anchors.emplace_back();
    for (const unsigned char c : heading) {
      if (c == ' ') anchor += '-';
      if (std::isalnum(c) || c == '-' || c == '_')
        anchor += static_cast<char>(std::tolower(c));
    }
  }
  return anchors;
}

TEST(Manual, HasEveryFlagOfTheHelp) {
  const std::vector<std::string> flags = FindAll(
      RunProgram("misuse_subject", {"--help"}).output, "  (--lockstep_\\w+)");
  ASSERT_THAT(flags, SizeIs(Gt(15)));
  const std::vector<std::string> documented =
      FindAll(ReadFile("docs/running.md") + ReadFile("docs/clusters.md"),
              "`(--lockstep_\\w+)");
  for (const std::string& flag : flags) EXPECT_THAT(documented, Contains(flag));
}

TEST(Manual, HasEveryKindOfFailure) {
  const std::string page = ReadFile("docs/failures.md");
  for (int i = 0; i <= static_cast<int>(FailureKind::kStridedTensor); ++i) {
    const auto name = internal::KindName(static_cast<FailureKind>(i));
    EXPECT_THAT(page,
                HasSubstr(absl::StrCat("\n| [`", name, "`](#", name, ")")));
  }
}

TEST(Manual, LinksOnlyToPagesAndHeadingsThatExist) {
  std::vector<fs::path> pages(fs::recursive_directory_iterator("docs"), {});
  std::erase_if(pages, [](auto& each) { return each.extension() != ".md"; });
  ASSERT_THAT(pages, SizeIs(Gt(15)));
  pages.insert(pages.end(), {"./CHANGELOG.md", "./README.md"});
  for (const fs::path& page : pages) {
    for (const std::string& link :
         FindAll(ReadFile(page), R"(\]\(([^)]*(?:\.md|#[^)]*))\))")) {
      SCOPED_TRACE(absl::StrCat(page.string(), " links to ", link));
      const size_t hash = link.find('#');
      const fs::path target =
          hash == 0 ? page : page.parent_path() / link.substr(0, hash);
      EXPECT_TRUE(fs::exists(target));
      if (hash == std::string::npos) continue;
      EXPECT_THAT(Anchors(target), Contains(link.substr(hash + 1)));
    }
  }
}

}  // namespace
}  // namespace lockstep::e2e
