// Cases whose ranks may be started while the case before them runs. They leave
// marks in $MARKS, and check each other's.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path Mark(const std::string& name) {
  return fs::path(absl::NullSafeStringView(std::getenv("MARKS"))) / name;
}

void PutMark(const std::string& mark, const std::string& text = "-") {
  std::error_code exists;
  fs::create_symlink(text, Mark(mark), exists);
}

bool Has(const std::string& mark) { return fs::is_symlink(Mark(mark)); }

void Await(absl::FunctionRef<bool()> condition) {
  while (!condition()) absl::SleepFor(absl::Milliseconds(1));
}

// Returns the first process that was started as this rank of `test`.
pid_t FirstProcessOf(const std::string& test) {
  const std::string mark = absl::StrCat(test, ".rank", Rank());
  Await([&] { return Has(mark); });
  return std::stoi(fs::read_symlink(Mark(mark)));
}

// It takes the place of LibTorch's, as it runs where ranks would connect.
class MarkingAdapter : public internal::Adapter {
 public:
  MarkingAdapter() { internal::linked_adapter = this; }

  void Enter(const internal::Assignment& own) override {
    test_ = own.test;
    const bool fails =
        own.test == "Fails.Always" || (own.test == "Fails.BesideAnotherCase" &&
                                       !Has("Fails.Before has ended"));
    if (!Has("Before has ended")) PutMark(own.test + " started early");
    PutMark(absl::StrCat(own.test, ".rank", own.rank), absl::StrCat(getpid()));
    if (own.test == "Crashes.Once" && FirstProcessOf(own.test) == getpid())
      std::abort();
    if (fails) throw std::runtime_error("no port is free");
    connected_ = true;
  }

  void Publish(const Cluster& /*cluster*/, const std::string& /*key*/,
               const std::string& /*value*/) override {}
  std::string LookUp(const Cluster& /*cluster*/,
                     const std::string& /*key*/) override {
    return "";
  }
  void KeepGroups() override {}
  void Renew(const internal::Assignment& /*assignment*/) override {}
  // A rank that has not connected calls this only once it has reported why.
  void BeforeWait() override {
    if (!connected_) PutMark(test_ + " has failed");
  }
  bool DrewUnseeded() override { return false; }
  void AwaitDevice() override {}
  void Leave(bool /*orderly*/) override {}

 private:
  std::string test_;
  bool connected_ = false;
};

MarkingAdapter adapter;

World Two() { return World(2).NoGroup().Timeout(absl::Seconds(20)); }

// This is the first of the user's code that a rank runs.
class MarkingListener : public testing::EmptyTestEventListener {
  void OnTestProgramStart(const testing::UnitTest& /*unit*/) override {
    if (InRank()) PutMark(absl::StrCat("user code in ", getpid()));
  }
};

DIST_TEST(Early, Before, Two()) {
  const pid_t next = FirstProcessOf("Later.Case");
  PutMark("descriptors", absl::StrCat(internal::OpenDescriptors().size()));
  absl::SleepFor(absl::Milliseconds(500));  // The timeline must not show this.
  EXPECT_FALSE(Has(absl::StrCat("user code in ", next)));
}
DIST_TEST(Early, Skipped, Two().RunIf(Standalone())) {}
DIST_TEST(Later, Case, Two().Env("WORD", "later")) {
  EXPECT_EQ(FirstProcessOf("Later.Case"), getpid());
  EXPECT_TRUE(Has(absl::StrCat("user code in ", getpid())));
  EXPECT_STREQ(std::getenv("WORD"), "later");
  // The second fork server has the lock of the first one's directory.
  EXPECT_LE(internal::OpenDescriptors().size(),
            std::stoul(fs::read_symlink(Mark("descriptors"))) + 1);
}

DIST_TEST(Killed, Before, Two()) {
  const pid_t next = FirstProcessOf("Killed.Case");
  if (Rank() == 1) kill(next, SIGKILL);
}
DIST_TEST(Killed, Case, Two()) {
  EXPECT_NE(FirstProcessOf("Killed.Case"), getpid());
}

DIST_TEST(Fails, Before, Two()) {
  Await([] { return Has("Fails.BesideAnotherCase has failed"); });
  FirstProcessOf("Fails.BesideAnotherCase");
  Sync();
  PutMark("Fails.Before has ended");
}
DIST_TEST(Fails, BesideAnotherCase, Two()) {
  EXPECT_NE(FirstProcessOf("Fails.BesideAnotherCase"), getpid());
}
DIST_TEST(Fails, Always, Two()) {}

DIST_TEST(Crashes, Before, Two()) {
  const pid_t next = FirstProcessOf("Crashes.Once");
  Await([&] { return kill(next, 0) != 0; });
}
DIST_TEST(Crashes, Once, Two()) {}

DIST_TEST(Removes, AllTemporaryFiles, Two()) {
  FirstProcessOf("Removes.Next");
  Sync();
  if (Rank() != 0) return;
  for (const auto& entry : fs::directory_iterator(fs::temp_directory_path()))
    fs::remove_all(entry);
}
DIST_TEST(Removes, Next, Two()) { EXPECT_TRUE(fs::is_directory(SharedDir())); }

DIST_TEST(Exit, OfTheFirst, Two()) {
  FirstProcessOf("Exit.OfTheSecond");
  if (Rank() == 1) std::atexit([] { _exit(3); });
}
DIST_TEST(Exit, OfTheSecond, Two()) {
  if (Rank() == 1 && fork() == 0) _exit(pause());
}
DIST_TEST(Exit, OfTheThird, Two()) {}

// A correct run passes however long this takes. It is only the time in which a
// wrongly started rank would leave its mark.
DIST_TEST(NotEarly, Before, Two()) {
  absl::SleepFor(absl::Milliseconds(300));
  PutMark("Before has ended");
}
DIST_TEST(NotEarly, IfAsked, Two()) {
  EXPECT_FALSE(Has("NotEarly.IfAsked started early"));
}
TEST(NotEarly, Plain) {}
DIST_TEST(NotEarly, AfterPlain, Two()) {
  EXPECT_FALSE(Has("NotEarly.AfterPlain started early"));
}
DIST_TEST(NotEarly, Spawned, Two().Spawn()) {
  EXPECT_FALSE(Has("NotEarly.Spawned started early"));
}
DIST_TEST(NotEarly, Large, World(9).NoGroup()) {
  EXPECT_FALSE(Has("NotEarly.Large started early"));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(
      new lockstep::MarkingListener);
  return RUN_ALL_TESTS();
}
