// Tests with several phases, restarted ranks, and a fault at each call.

#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/torch.h"

namespace lockstep::restarts_test {
namespace {

using enum FailureKind;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

World OnBoth(int size) {
  return World(size)
      .Backends(Backend::kGloo, Backend::kNcclOnCpu)
      .Timeout(absl::Seconds(20));
}

int CountRanks(const GroupPtr& group = Group(), int64_t elements = 1) {
  std::vector<at::Tensor> values = {at::ones({elements}, Device())};
  group->allreduce(values)->wait();
  return values[0][0].item<int>();
}

void Append(const std::string& name, const std::string& word) {
  std::ofstream(SharedDir() / name, std::ios::app) << word << "\n";
}

std::vector<std::string> WordsIn(const std::string& name) {
  std::ifstream file(SharedDir() / name);
  std::vector<std::string> words;
  for (std::string word; file >> word;) words.push_back(word);
  return words;
}

// The failure shows that the last phase has run.
DIST_TEST(Then, RunsFreshProcessesAtEachSizeInOneDirectory,
          OnBoth(2).Then(3).Then(1).FailsWith(
              kAssertion, {"the end", "this was in phase 2, with 1 rank"})) {
  static int runs = 0;
  if (++runs != 1 || CountRanks() != WorldSize() ||
      Store()->add(absl::StrCat(Rank()), 1) != 1)
    throw std::logic_error("not fresh");
  if (Rank() == 0)
    Append("phases",
           absl::StrCat(Phase(), ":", WorldSize(), SharedDir().native()));
  const std::string dir = SharedDir();
  if (Phase() == 2 &&
      WordsIn("phases") == std::vector{"0:2" + dir, "1:3" + dir, "2:1" + dir})
    FAIL() << "the end";
}

DIST_TEST(Then, StopsAtThePhaseThatFails,
          World(2).Then(2).FailsWith(kAssertion, {"this was in phase 0"})) {
  EXPECT_EQ(Phase(), 1);
}

DIST_TEST(Then, FollowsAPhaseInWhichAllRanksWereKilled,
          World(2).Then(3).Inject(Fault::Kill(0, AtPoint("step", 2)),
                                  Fault::Kill(1, AtPoint("step", 2)))) {
  for (int step = 0; step < 2; ++step) {
    FaultPoint("step");
    if (Rank() == 0) Append("steps", absl::StrCat(Phase(), step));
  }
  ASSERT_EQ(Phase(), 1);
  Sync();
  EXPECT_THAT(WordsIn("steps"), ElementsAre("00", "10", "11"));
}

DIST_TEST(Then, KeepsAFaultForThePhaseInWhichItCanFire,
          World(2).Then(3).Inject(Fault::Kill(2, AtPoint("end")),
                                  Fault::Kill(1, AtPoint("end")).InPhase(1))) {
  FaultPoint("end");
  EXPECT_TRUE(Phase() == 0 || Rank() == 0);
  if (Phase() == 0) {
    EXPECT_EQ(CountRanks(), 2);
  }
}

DIST_TEST(Then, FailsIfAFaultFiresInNoPhase,
          World(2)
              .Then(1)
              .Inject(Fault::Kill(1, AtPoint("late")))
              .FailsWith(kError, {"never fired"})) {
  if (Phase() == 1) FaultPoint("late");
}

// Ranks finish connecting at different times, so each run is another chance.
DIST_TEST(NewGroup, ReturnsOnAllRanksBeforeOneIsKilled,
          OnBoth(8).Then(8).Then(8).Inject(
              Fault::Kill(0, AtPoint("connected")).InPhase(0),
              Fault::Kill(1, AtPoint("connected")).InPhase(1),
              Fault::Kill(7, AtPoint("connected")).InPhase(2))) {
  const GroupPtr group = NewGroup({0, 1, 2, 3, 4, 5, 6, 7});
  FaultPoint("connected");
  EXPECT_EQ(group->getSize(), 8);
}

// The survivors' call fails, and all go on in a new group.
GroupPtr Recover(const std::string& name = "") {
  if (Restarts() == 0) {
    Group()->setTimeout(std::chrono::seconds(1));
    EXPECT_EQ(CountRanks(), WorldSize());
    NewGroup({0, 1, 2}, name);
    EXPECT_THROW(CountRanks(), std::exception);
  }
  return NewGroup({0, 1, 2}, name);
}

World Restarting(int rank) {
  return OnBoth(3).Inject(Fault::Restart(rank, BeforeCall(2)));
}

DIST_TEST(ARestartedRank, JoinsANewGroup, Restarting(1)) {
  Append(absl::StrCat("pids", Rank()), absl::StrCat(getpid()));
  EXPECT_EQ(CountRanks(Recover()), 3);
  EXPECT_THAT(GatherValues(Restarts()), ElementsAre(0, 1, 0));
  const std::vector<std::string> pids = WordsIn("pids1");
  EXPECT_THAT(pids, ElementsAre(testing::Ne(pids.back()), testing::_));
}

DIST_TEST(ARestartedRank, MayBeRankZeroAndBeSpawned, Restarting(0).Spawn()) {
  EXPECT_EQ(CountRanks(Recover("again")), 3);
}

DIST_TEST(ARestartedRank, IsChecked,
          Restarting(1).FailsWith(kCollectiveMismatch,
                                  {"call 1 in group \"again #2\"", "float32[2]",
                                   "restarts_test.cc:",
                                   "injected: restart rank 1"})) {
  CountRanks(Recover("again"), 1 + Restarts());
}

DIST_TEST(ARestartedRank, CanDeadlock, Restarting(1).FailsWith(kDeadlock)) {
  const GroupPtr group = Recover();
  Restarts() == 0 ? Sync() : static_cast<void>(CountRanks(group));
}

DIST_TEST(ARestartedRank, HasNoGroupOfTheWorld, Restarting(2)) {
  Recover();
  if (Rank() == 2) {
    EXPECT_THAT(Group, ThrowsMessage<std::logic_error>(
                           HasSubstr("in a restarted rank")));
  }
}

DIST_TEST(ARestartedRank, DoesNotHideACheckThatNobodyMakesLater,
          Restarting(1).FailsWith(kError, {"a check has nothing to compare"})) {
  Recover();
  if (Rank() == 0) {
    EXPECT_REPLICATED(1, {1, 2});
  }
}

DIST_TEST(ARestartedRank, ExcusesACheckThatItsDeathPrevented,
          World(3).Inject(Fault::Restart(1, AtPoint("check")))) {
  if (Restarts() == 0 && Rank() != 2) {
    FaultPoint("check");
    EXPECT_REPLICATED(1, {1, 2});
  }
  Sync();
}

void StartAProcess() {
  if (fork() == 0) _exit(pause());
}

DIST_TEST(ARestartedRank, MayLeaveTheProcessesOfItsFirstLife,
          World(1).Inject(Fault::Restart(0, AtPoint("end")))) {
  if (Restarts() == 0) StartAProcess();
  FaultPoint("end");
}

DIST_TEST(ARestartedRank, MustEndTheProcessesOfItsLastLife,
          World(1)
              .Inject(Fault::Restart(0, AtPoint("end")))
              .FailsWith(kLeak, {"rank 0 left a process running"})) {
  StartAProcess();
  FaultPoint("end");
}

DIST_TEST(ARestartedRank, KeepsWhatItHadReported,
          World(1)
              .Inject(Fault::Restart(0, AtPoint("end")))
              .FailsWith(kAssertion, {"in the first process"})) {
  EXPECT_EQ(Restarts(), 1) << "in the first process";
  FaultPoint("end");
}

DIST_TEST(ARestartedRank, CanBeRestartedAgain,
          World(2).NoGroup().Inject(Fault::Restart(1, AtPoint("step")),
                                    Fault::Restart(1, AtPoint("step")))) {
  FaultPoint("step");
  EXPECT_THAT(GatherValues(Restarts()), ElementsAre(0, 2));
}

DIST_TEST(ARestartedRank, MayBeEveryRank,
          OnBoth(2).Inject(Fault::Restart(0, AtPoint("end")),
                           Fault::Restart(1, AtPoint("end")))) {
  EXPECT_EQ(CountRanks(NewGroup({0, 1})), 2);
  Sync();
  FaultPoint("end");
  EXPECT_EQ(Restarts(), 1);
}

// Makes three calls, and tries each again if it fails, except for that of
// `fragile`.
void CallWithRetries(int fragile_rank = -1, int fragile_call = 0) {
  for (int call = 1; call <= 3; ++call) {
    try {
      call == 2 ? static_cast<void>(Group()->barrier()->wait())
                : static_cast<void>(CountRanks());
    } catch (const c10::DistBackendError&) {
      if (Rank() == fragile_rank && call == fragile_call) throw;
      call == 2 ? static_cast<void>(Group()->barrier()->wait())
                : static_cast<void>(CountRanks());
    }
  }
}

World FailingEachCall(const std::string& op = "") {
  return OnBoth(2).Inject(Fault::FailCall(kEachRank, BeforeEachCall(op)));
}

DIST_TEST(AFaultAtEachCall, PassesIfAllAreSurvived, FailingEachCall()) {
  CallWithRetries();
}

DIST_TEST(AFaultAtEachCall, ReportsTheFirstThatIsNot,
          FailingEachCall().FailsWith(
              kException,
              {"does not survive: fail a call of rank 1 before call 2",
               "at 4 other calls"})) {
  CallWithRetries(1, 2);
}

DIST_TEST(AFaultAtEachCall, CountsOnlyTheOperationThatItNames,
          FailingEachCall("allreduce")
              .FailsWith(kException,
                         {"rank 1 before allreduce 2", "at 3 other calls"})) {
  CallWithRetries(1, 3);
}

DIST_TEST(AFaultAtEachCall, GoesThroughAllPhases,
          World(1)
              .Then(2)
              .Inject(Fault::FailCall(0, BeforeEachCall()))
              .FailsWith(kException,
                         {"before call 3 in phase 1", "at 5 other calls"})) {
  CallWithRetries(Phase() == 1 ? 0 : -1, 3);
}

DIST_TEST(AFaultAtEachCall, CanRestartEachRank,
          OnBoth(2).Inject(Fault::Restart(kEachRank, BeforeEachCall()))) {
  GroupPtr group = Restarts() == 0 ? Group() : NewGroup({0, 1});
  for (auto step = std::ssize(WordsIn("steps")); step < 2;) {
    try {
      EXPECT_EQ(CountRanks(group), 2);
      ++step;
      if (Rank() == 0) Append("steps", "done");
      Sync();
    } catch (const std::exception&) {
      group = NewGroup({0, 1});
    }
  }
}

}  // namespace
}  // namespace lockstep::restarts_test
