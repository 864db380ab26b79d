#include "lockstep/internal/process/private_dir.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline process {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

TEST(PrivateDir, IsForItsUserAloneAndGoesWithItsLastOwner) {
  fs::path path;
  {
    PrivateDir first = PrivateDir::Make().value();
    path = first.path();
    const PrivateDir second = std::move(first);
    EXPECT_TRUE(path.is_absolute());
    EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_all);
    std::ofstream(path / "file") << "text";
  }
  EXPECT_FALSE(fs::exists(path));
}

TEST(PrivateDir, SaysWhereItCouldNotBeMade) {
  EXPECT_THAT(PrivateDir::MakeIn("/no/such").status().message(),
              HasSubstr("/no/such: No such file"));
}

TEST(PrivateDir, LiesInTheFirstVariableThatWorks) {
  const PrivateDir parent = PrivateDir::MakeIn("/tmp").value();
  const auto where = [&] {
    setenv("TEST_TMPDIR", "/no/such", 1);
    setenv("TMPDIR", parent.path().c_str(), 1);
    return PrivateDir::Make().value().path().parent_path().string();
  };
  EXPECT_EQ(RunInChild(where, absl::Minutes(1)).value(), parent.path());
}

TEST(RemoveTree, FollowsNoLink) {
  const PrivateDir dir = PrivateDir::Make().value();
  fs::create_directories(dir.path() / "kept/inside");
  fs::create_directories(dir.path() / "doomed");
  fs::create_symlink(dir.path() / "kept", dir.path() / "doomed/link");
  RemoveTree(dir.path() / "doomed");
  EXPECT_FALSE(fs::exists(dir.path() / "doomed"));
  EXPECT_TRUE(fs::exists(dir.path() / "kept/inside"));
}

TEST(RemoveTree, OpensWhatItsOwnerLocked) {
  const auto lock_and_remove = []() -> std::string {
    // Permissions do not apply to root, so root runs this test as another user.
    constexpr uid_t kNobody = 65534;
    if (getuid() == 0 && setuid(kNobody) != 0) unshare(CLONE_NEWUSER);
    const PrivateDir dir = PrivateDir::MakeIn("/tmp").value();
    const fs::path top = dir.path() / "a";
    fs::create_directories(top / "b/c");
    fs::permissions(top / "b", fs::perms::none);
    fs::permissions(top, fs::perms::none);
    if (std::error_code error; fs::exists(top / "b", error)) return "open";
    RemoveTree(top);
    return fs::exists(top) ? "left" : "removed";
  };
  const std::string result =
      RunInChild(lock_and_remove, absl::Minutes(1)).value();
  if (result == "open") GTEST_SKIP() << "no permission stops this process";
  EXPECT_EQ(result, "removed");
}

TEST(PrivateDir, IsSweptOnceNoProcessHoldsIt) {
  const PrivateDir in_use = PrivateDir::MakeAndSweep().value();
  const PrivateDir unmarked = PrivateDir::Make().value();
  const std::filesystem::path orphaned =
      RunInChild(
          [] {
            // The child runs no static destructor.
            static const PrivateDir left = PrivateDir::MakeAndSweep().value();
            return left.path().native();
          },
          absl::Seconds(30))
          .value();
  ASSERT_TRUE(std::filesystem::exists(orphaned));
  const PrivateDir copy = PrivateDir::Make().value();
  std::filesystem::copy(orphaned, copy.path());
  ASSERT_TRUE(PrivateDir::MakeAndSweep().ok());
  EXPECT_TRUE(std::filesystem::exists(copy.path()));
  EXPECT_FALSE(std::filesystem::exists(orphaned));
  EXPECT_TRUE(std::filesystem::exists(in_use.path()));
  EXPECT_TRUE(std::filesystem::exists(unmarked.path()));
}

}  // namespace
}  // namespace lockstep::internal::inline process
