// Tests GPU leases between programs that run side by side on a simulated
// machine.

#include <csignal>
#include <fstream>
#include <list>
#include <string>
#include <utility>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class Leases : public testing::Test {
 protected:
  Leases() { std::ofstream(dir_.path() / "hold") << 1; }
  ~Leases() override {
    Release();
    for (Subject& subject : subjects_) subject.AwaitEnd();
    for (Subject& subject : subjects_)
      subject.Finish(std::exchange(orphans_, 0));
  }

  Subject& Start(const std::string& test, Variables variables) {
    variables.insert({{"HOLD", dir_.path() / "hold"},
                      {"LOCKSTEP_GPU_LOCK", dir_.path() / "lock"}});
    return subjects_.emplace_back(
        "runner_subject",
        Arguments{"--gtest_filter=Leases." + test, "--lockstep_live_output"},
        variables);
  }

  // Starts a program that holds GPUs, and returns once it has them.
  Subject& Holder(const std::string& test, const Variables& variables,
                  const std::string& gpus) {
    Subject& subject = Start(test, variables);
    EXPECT_THAT(subject.AwaitOutput(">\n"),
                HasSubstr("sees GPUs <" + gpus + ">"));
    return subject;
  }

  Subject& Waiter(const std::string& test, const Variables& variables) {
    Subject& subject = Start(test, variables);
    EXPECT_THAT(subject.AwaitOutput("that other tests use"),
                AllOf(HasSubstr("[ WAITING  ]"), Not(HasSubstr("sees GPUs"))));
    return subject;
  }

  void Release() const { std::filesystem::remove(dir_.path() / "hold"); }

  int orphans_ = 0;

 private:
  const internal::PrivateDir dir_ = NewDir();
  std::list<Subject> subjects_;
};

TEST_F(Leases, GiveEachTestItsOwnGpusAllAtOnce) {
  const Variables machine = {{"GPUS", "abcd"}};
  Holder("One", machine, "0");
  Holder("Two", machine, "1,2");
  Holder("None", machine, "");
  Subject& last = Waiter("Two", machine);
  Release();
  EXPECT_THAT(last.AwaitEnd(), Passes());
}

TEST_F(Leases, GiveOneGpuAndAHostIdEachToRanksThatShareIt) {
  Subject& shared = Holder("Shared", {{"GPUS", "ab"}}, "0");
  Holder("One", {{"GPUS", "ab"}}, "1");
  Release();
  EXPECT_THAT(shared.AwaitEnd(),
              AllOf(Passes(), Says("rank 0 is on host lockstep-rank-0\n"),
                    Says("rank 2 is on host lockstep-rank-2\n")));
}

TEST_F(Leases, KnowAGpuByIndexAndByUuid) {
  Holder("One", {{"GPUS", "b"}, {"CUDA_VISIBLE_DEVICES", "1"}}, "1");
  Holder("One", {{"GPUS", "bc"}, {"CUDA_VISIBLE_DEVICES", "GPU-b,GPU-c"}},
         "GPU-c");
  Waiter("All", {{"GPUS", "abc"}});
}

TEST_F(Leases, EndWithSigkill) {
  Subject& holder = Holder("All", {{"GPUS", "ab"}}, "0,1");
  Subject& waiter = Waiter("One", {{"GPUS", "ab"}});
  kill(holder.pid(), SIGKILL);
  orphans_ = 1;
  EXPECT_THAT(waiter.AwaitOutput(">\n"), HasSubstr("sees GPUs <0>"));
}

TEST_F(Leases, CoverAPlainTest) {
  Holder("Plainly", {{"GPUS", "ab"}}, "");
  Holder("One", {{"GPUS", "ab"}}, "1");
  Waiter("Plainly", {{"GPUS", "ab"}});
}

TEST_F(Leases, AreNotWaitedForBeyondBazelsTimeoutOrAnInterruption) {
  Holder("One", {{"GPUS", "a"}}, "0");
  EXPECT_THAT(Start("One", {{"GPUS", "a"}, {"TEST_TIMEOUT", "1"}}).AwaitEnd(),
              AllOf(FailsWith({"error"}), Says("the test was not started")));
  Subject& waiter = Waiter("One", {{"GPUS", "a"}});
  kill(waiter.pid(), SIGTERM);
  EXPECT_THAT(waiter.AwaitEnd(), Says("interrupted by SIGTERM"));
}

TEST_F(Leases, CanBeTurnedOffAndSaySoIfTheyCannotWork) {
  Holder("One", {{"GPUS", "a"}}, "0");
  Holder("One", {{"GPUS", "a"}, {"LOCKSTEP_GPU_LOCK", "Off"}}, "");
  EXPECT_THAT(
      Start("One", {{"GPUS", "a"}, {"LOCKSTEP_GPU_LOCK", "/no/such/file"}})
          .AwaitEnd(),
      AllOf(FailsWith({"error"}),
            Says("Give --lockstep_gpu_lock another file")));
}

}  // namespace
}  // namespace lockstep::e2e
