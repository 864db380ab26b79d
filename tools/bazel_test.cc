// tools/bazel, with stand-ins for the package manager and for Bazel itself.

#include <sys/stat.h>

#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using internal::ExitStatus;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

// Logs what it is asked for, runs $MIDWAY, and installs a Bazel that prints its
// arguments and settings.
constexpr char kPackageManager[] = R"(
prefix=$4
echo "$*" >>"$HOME/installed"
mkdir "$prefix" "$prefix/bin" || exit
eval "${MIDWAY:-}"
cat >"$prefix/bin/bazel-real" <<'EOF'
#!/usr/bin/env bash
printf '<%s>' "${@:3}"
cat "${2#--bazelrc=}"
exit "${BAZEL_STATUS:-0}"
EOF
chmod +x "$prefix/bin/bazel-real")";

testing::Matcher<const Outcome&> Exits(int code) {
  return Field("status", &Outcome::status, ExitStatus::Exited(code));
}

class Wrapper : public testing::Test {
 protected:
  // PATH has only these programs, so nothing can be downloaded.
  Wrapper() {
    WriteScript(bin_ / "micromamba", kPackageManager);
    for (const char* program :
         {"bash", "cat", "chmod", "dirname", "flock", "grep", "id", "mkdir",
          "mv", "readlink", "rm", "sha256sum", "touch", "uname"}) {
      const fs::path usual = fs::path("/usr/bin") / program;
      fs::create_symlink(fs::exists(usual) ? usual : fs::path("/bin") / program,
                         bin_ / program);
    }
  }

  // Runs `commands` in the home folder, where $BAZEL is the wrapper.
  Subject Start(const std::string& commands, Variables variables = {}) const {
    variables.insert({{"PATH", bin_},
                      {"HOME", home_},
                      {"BAZEL", fs::absolute("tools/bazel")}});
    return {bin_ / "bash", {"-c", "cd && { " + commands + "; }"}, variables};
  }

  Outcome Shell(const std::string& commands,
                const Variables& variables = {}) const {
    return Start(commands, variables).Finish();
  }

  std::vector<std::string> Installed() const {
    return absl::StrSplit(ReadFile(home_ / "installed"), '\n',
                          absl::SkipEmpty());
  }

  const internal::PrivateDir dir_ = NewDir();
  const fs::path home_ = dir_.path();
  const fs::path bin_ = home_ / "bin";
};

TEST_F(Wrapper, InstallsOnFirstUseOnly) {
  EXPECT_THAT(Shell("$BAZEL info"),
              AllOf(Exits(0), Says("installing libtorch-"), Says("<info>")));
  fs::remove(bin_ / "micromamba");
  EXPECT_THAT(Shell("$BAZEL info"), AllOf(Exits(0), Says("<info>")));
  EXPECT_THAT(Installed(),
              ElementsAre(HasSubstr(" bazel=7."), HasSubstr(" libtorch=2.14")));
}

TEST_F(Wrapper, PassesArgumentsAndStatusOn) {
  EXPECT_THAT(Shell("$BAZEL test 'a  b' '' '*'", {{"BAZEL_STATUS", "3"}}),
              AllOf(Exits(3), Says("<test><a  b><><*>")));
}

TEST_F(Wrapper, TakesAnyOfThePackageManagers) {
  fs::rename(bin_ / "micromamba", bin_ / "mamba");
  EXPECT_THAT(Shell("$BAZEL", {{"LOCKSTEP_CACHE", "a"}}), Exits(0));
  fs::rename(bin_ / "mamba", bin_ / "conda");
  EXPECT_THAT(Shell("$BAZEL", {{"LOCKSTEP_CACHE", " ~/b "}}), Exits(0));
  fs::rename(bin_ / "conda", home_ / "off_path");
  EXPECT_THAT(Shell("$BAZEL", {{"MAMBA_EXE", home_ / "off_path"}}), Exits(0));
  EXPECT_THAT(Installed(), SizeIs(6));
  EXPECT_TRUE(fs::exists(home_ / "a") && fs::exists(home_ / "b"));
}

TEST_F(Wrapper, SaysInOneLineWhatToInstall) {
  fs::remove(bin_ / "micromamba");
  const Outcome outcome = Shell("$BAZEL info");
  EXPECT_THAT(outcome, AllOf(Exits(1), Says("install micromamba, mamba or")));
  EXPECT_EQ(outcome.Count("\n"), 1) << outcome.output;
}

TEST_F(Wrapper, StartsAfreshAfterAFailureOrAnInterruption) {
  for (const char* midway : {"exit 1", "kill -KILL $PPID; exit 0"}) {
    fs::remove_all(home_ / ".cache");
    // An installer whose shell was killed is an orphan.
    Subject first = Start("$BAZEL info", {{"MIDWAY", midway}});
    EXPECT_THAT(first.Finish(/*orphans=*/1),
                AllOf(Exits(1), Says("safe to run this again")));
    EXPECT_THAT(Shell("$BAZEL info"), AllOf(Exits(0), Says("<info>")));
  }
}

TEST_F(Wrapper, InstallsOnceWhenStartedTwice) {
  ASSERT_EQ(mkfifo((home_ / "started").c_str(), 0600), 0);
  ASSERT_EQ(mkfifo((home_ / "go_on").c_str(), 0600), 0);
  Subject both = Start(
      "$BAZEL one & read -r <started; $BAZEL two & wait",
      {{"MIDWAY",
        "[[ $prefix != */bazel-* ]] || { echo >started; read -r <go_on; }"}});
  both.AwaitOutput("waiting for another installation");
  std::ofstream(home_ / "go_on") << '\n';
  EXPECT_THAT(both.Finish(), AllOf(Says("<one>"), Says("<two>")));
  EXPECT_THAT(Installed(), SizeIs(2));
}

TEST_F(Wrapper, InstallsCudaOnlyWhenAsked) {
  Shell("$BAZEL run //:program -- --config=cuda");
  EXPECT_THAT(Installed(), SizeIs(2));
  Shell("$BAZEL test --config cuda");
  EXPECT_THAT(Installed().back(), AllOf(HasSubstr("=cuda"), HasSubstr("nccl")));
}

TEST_F(Wrapper, LeavesLibTorchOutIfTheUserHasOne) {
  const Variables own = {{"LOCKSTEP_LIBTORCH", "~/my torch/"}};
  EXPECT_THAT(Shell("$BAZEL", own),
              AllOf(Exits(1), Says("my torch', which has no lib/")));
  EXPECT_THAT(Installed(), IsEmpty());
  WriteScript(home_ / "my torch/lib/libtorch_cpu.so", "");
  EXPECT_THAT(Shell("$BAZEL", own), Exits(0));
  EXPECT_THAT(Installed().back(),
              AllOf(HasSubstr(" gxx"), Not(HasSubstr(" libtorch="))));
}

TEST_F(Wrapper, InstallsNoLibTorchIfToldSo) {
  for (const char* word : {"none", " None ", "OFF", "0"})
    EXPECT_THAT(Shell("$BAZEL", {{"LOCKSTEP_LIBTORCH", word}}), Exits(0));
  EXPECT_THAT(Installed(),
              ElementsAre(HasSubstr(" bazel="), Not(HasSubstr(" libtorch="))));
}

TEST_F(Wrapper, ShowsTheSandboxALibTorchUnderTmp) {
  std::string folder = "/tmp/lockstep-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  WriteScript(folder + "/lib/libtorch_cpu.so", "");
  EXPECT_THAT(Shell("$BAZEL", {{"LOCKSTEP_LIBTORCH", folder}}),
              Says("--sandbox_add_mount_pair=/tmp\n"));
  fs::remove_all(folder);
}

TEST_F(Wrapper, LeavesBzlmodOnInAWorkspaceThatUsesIt) {
  const std::string in_a_subfolder = "mkdir -p sub && cd sub && $BAZEL";
  EXPECT_THAT(Shell("touch WORKSPACE; " + in_a_subfolder),
              Says("--noenable_bzlmod"));
  EXPECT_THAT(Shell("touch MODULE.bazel; " + in_a_subfolder),
              AllOf(Exits(0), Not(Says("--noenable_bzlmod"))));
}

TEST_F(Wrapper, PassesTheVariablesOfFlagsOnToTheTests) {
  EXPECT_THAT(
      Shell("$BAZEL", {{"LOCKSTEP_REQUIRE", "gpus"}, {"LOCKSTEP_CACHE", "a"}}),
      AllOf(Says("test --test_env=LOCKSTEP_REQUIRE\n"),
            Not(Says("--test_env=LOCKSTEP_CACHE"))));
}

TEST_F(Wrapper, RefusesACacheThatItCannotUse) {
  for (const char* cache : {"~/with space", "/dev/null/below"}) {
    EXPECT_THAT(Shell("$BAZEL", {{"LOCKSTEP_CACHE", cache}}),
                AllOf(Exits(1), Says("set LOCKSTEP_CACHE")));
  }
  EXPECT_THAT(Installed(), IsEmpty());
}

}  // namespace
}  // namespace lockstep::e2e
