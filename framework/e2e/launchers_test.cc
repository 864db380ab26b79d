// Tests two nodes on this machine under the real torchrun and the real mpirun.
// Both are in $LAUNCHERS/bin, which .ci/full installs.

#include <cstdlib>
#include <string>
#include <vector>

#include "lockstep/e2e/subject.h"
#include "lockstep/internal/ipc/port.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;

// Each script runs "$@" on two nodes. Their exit statuses go to files, because
// a launcher exits with a status of its own.
constexpr char kTorchrun[] = R"(
for node in 0 1; do
  torchrun --nnodes=2 --node-rank=$node --nproc-per-node=1 --master-addr=127.0.0.1 \
    --master-port=$MASTER_PORT --no-python "$@" &
done
wait)";
constexpr char kTorchrunPerGpu[] = R"(
torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=$MASTER_PORT --no-python "$@")";
constexpr char kMpirun[] = R"(
mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 "$@")";

class Launcher : public testing::TestWithParam<const char*> {
 protected:
  Outcome Launch(const std::string& filter) const {
    const std::filesystem::path& dir = dir_.path();
    WriteScript(dir / "launch", GetParam());
    WriteScript(dir / "node", R"("$@"; echo $? >>"$HOME/statuses")");
    const std::string prefix(
        absl::NullSafeStringView(std::getenv("LAUNCHERS")));
    return RunProgram(
        dir / "launch",
        {dir / "node", "framework/e2e/cluster_subject", "--lockstep_cluster",
         "--gtest_filter=" + filter, "--gtest_output=xml:" + Xml().native()},
        {{"PATH", prefix + "/bin:/usr/bin:/bin"},
         {"HOME", dir},
         {"TMPDIR", dir},
         {"MASTER_PORT", std::to_string(port_.number())}});
  }

  std::filesystem::path Xml() const { return dir_.path() / "report.xml"; }
  std::string Statuses() const { return ReadFile(dir_.path() / "statuses"); }

 private:
  const internal::PrivateDir dir_ = NewDir();
  const internal::ReservedPort port_ =
      internal::ReservedPort::Reserve().value();
};

INSTANTIATE_TEST_SUITE_P(Torchrun, Launcher,
                         testing::Values(kTorchrun, kTorchrunPerGpu));
INSTANTIATE_TEST_SUITE_P(Mpirun, Launcher, testing::Values(kMpirun));

TEST_P(Launcher, PassesTestsOfFourRanksOnTwoNodes) {
  EXPECT_THAT(Launch("Passing.*"),
              AllOf(Passes(), Says("Node 1 of 2 is done")));
  EXPECT_EQ(Statuses(), "0\n0\n");
  EXPECT_EQ(XPath(Xml(), "count(//testcase[not(failure or skipped)])"), "9");
}

TEST_P(Launcher, NamesAMismatchBetweenTheNodes) {
  EXPECT_THAT(Launch("Failing.SizeMismatch").Kinds(),
              testing::ElementsAre("collective-mismatch"));
  EXPECT_EQ(Statuses(), "1\n1\n");
  EXPECT_THAT(XPath(Xml(), "string(//failure)"),
              AllOf(testing::HasSubstr("ranks 2-3  allreduce  float32[4000]"),
                    testing::HasSubstr("ranks 2-3 on node 1")));
}

}  // namespace
}  // namespace lockstep::e2e
