#include "lockstep/internal/base/checked_file.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline base {
namespace {

using ::testing::HasSubstr;

constexpr FileFormat kFormat = {.kind = "notes", .version = 2};

class CheckedFile : public testing::Test {
 protected:
  std::string Read() const {
    const absl::StatusOr<std::string> contents =
        ReadCheckedFile(path_, kFormat);
    return contents.ok() ? *contents
                         : "error: " + std::string(contents.status().message());
  }

  std::string ReadAs(const std::string& bytes) const {
    std::ofstream(path_) << bytes;
    return Read();
  }

  // Writes the file in a child whose file size limit is too small for it.
  absl::StatusOr<std::string> WriteInChild(void (*on_limit)(int)) const {
    return RunInChild(
        [&] {
          const rlimit none = {0, 0};
          const rlimit little = {100, 100};
          setrlimit(RLIMIT_CORE, &none);
          setrlimit(RLIMIT_FSIZE, &little);
          std::signal(SIGXFSZ, on_limit);
          return WriteCheckedFile(path_, kFormat, std::string(1000, 'x'))
              .ToString();
        },
        absl::Seconds(30));
  }

  const PrivateDir dir_ = *PrivateDir::Make();
  const std::filesystem::path path_ = dir_.path() / "file";
};

// The checksum is CRC32C's published check value.
constexpr char kWhole[] = "notes 2 9 3808858755\n123456789";

TEST_F(CheckedFile, HasTheDocumentedLayout) {
  const std::filesystem::path deep = dir_.path() / "new/folder/file";
  ASSERT_TRUE(WriteCheckedFile(deep, kFormat, "123456789").ok());
  std::ifstream file(deep);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), kWhole);
  EXPECT_EQ(ReadAs(kWhole), "123456789");
  EXPECT_EQ(ReadAs("notes 1 0 0\n"), "");
}

TEST_F(CheckedFile, SaysWhatIsWrong) {
  EXPECT_THAT(Read(), HasSubstr("file cannot be read: No such file"));
  EXPECT_THAT(ReadAs("PK\3\4"), HasSubstr("file is not a notes file"));
  EXPECT_THAT(ReadAs("notes 3 new"), HasSubstr("has version 3"));
  EXPECT_THAT(ReadAs("notes 2 9 3808858755\n1234"), HasSubstr("is truncated"));
  EXPECT_THAT(ReadAs("notes 2 99999999999999 1\n"), HasSubstr("is truncated"));
}

TEST_F(CheckedFile, NoticesEveryCutAndEveryChangedByte) {
  const std::string whole = kWhole;
  for (size_t i = 0; i < whole.size(); ++i) {
    EXPECT_THAT(ReadAs(whole.substr(0, i)), HasSubstr("error: ")) << i;
    std::string changed = whole;
    changed[i] ^= 1;
    EXPECT_THAT(ReadAs(changed), HasSubstr("error: ")) << i;
  }
}

TEST_F(CheckedFile, KeepsTheOldContentsIfTheWriteFails) {
  ASSERT_TRUE(WriteCheckedFile(path_, kFormat, "old").ok());
  EXPECT_THAT(WriteInChild(SIG_IGN).value_or(""), HasSubstr("was not saved"));
  EXPECT_EQ(Read(), "old");
  EXPECT_EQ(
      std::ranges::distance(std::filesystem::directory_iterator(dir_.path())),
      1);
}

TEST_F(CheckedFile, KeepsTheOldContentsIfTheWriterDies) {
  ASSERT_TRUE(WriteCheckedFile(path_, kFormat, "old").ok());
  EXPECT_THAT(WriteInChild(SIG_DFL).status().message(), HasSubstr("SIGXFSZ"));
  EXPECT_EQ(Read(), "old");
}

}  // namespace
}  // namespace lockstep::internal::inline base
