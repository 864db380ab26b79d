// Tests orders of events that real processes produce only now and then.

#include "lockstep/launch/internal/outcome.h"

#include <csignal>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/launch/internal/protocol.h"

namespace lockstep::internal::inline launch {
namespace {

using ::testing::HasSubstr;

WorkerRecord Started(int rank) {
  WorkerRecord worker{.rank = rank};
  worker.Apply(ChildStarted{100 + rank}, absl::ZeroDuration());
  return worker;
}

WorkerRecord Threw(int rank, double second, const std::string& message) {
  WorkerRecord worker = Started(rank);
  worker.Apply(ExceptionThrown{"error", message}, absl::Seconds(second));
  return worker;
}

WorkerRecord Ended(int rank, int second, ExitStatus status) {
  WorkerRecord worker = Started(rank);
  worker.end = ChildEnd{.status = status, .time = absl::Seconds(second)};
  return worker;
}

TEST(FirstCause, IsALostConnectionOnlyIfThePeerThrowsMuchLater) {
  const WorkerRecord lost = Threw(0, 1, "Connection closed by peer");
  EXPECT_EQ(FirstCause({lost, Threw(1, 1.01, "a")}, {}).rank(), 1);
  const LaunchError error = FirstCause({lost, Threw(1, 1.3, "a")}, {});
  EXPECT_EQ(error.rank(), 0);
  EXPECT_THAT(error.what(), HasSubstr("later, rank 1 threw error: a"));
}

TEST(FirstCause, IsTheEarliest) {
  EXPECT_EQ(FirstCause({Threw(4, 2, "a"), Threw(5, 1, "b")}, {}).rank(), 5);
}

TEST(FirstCause, IsNoLostConnectionThatWasHeardOfBeforeTheDeath) {
  const WorkerRecord killed = Ended(2, 9, ExitStatus::Killed(SIGKILL));
  EXPECT_EQ(FirstCause({Threw(0, 1, "Connection closed by peer"),
                        Ended(1, 2, ExitStatus::Killed(SIGPIPE)), killed},
                       {})
                .rank(),
            2);
}

TEST(FirstCause, DatesACrashByItsFaultUnlessThatWasMended) {
  WorkerRecord crashed = Ended(1, 9, ExitStatus::Killed(SIGSEGV));
  crashed.Apply(CrashReport(crash_report::FatalSignal{SIGSEGV}),
                absl::Seconds(1));
  EXPECT_EQ(FirstCause({Threw(0, 2, "a"), crashed}, {}).rank(), 1);
  crashed.Apply(CrashReport(crash_report::Recovered()), absl::Seconds(1));
  EXPECT_EQ(FirstCause({Threw(0, 2, "a"), crashed}, {}).rank(), 0);
}

TEST(TimedOut, TellsAProgramThatNeverHandsOverFromOneThatNeverExits) {
  EXPECT_THAT(TimedOut({{}}, {}, absl::Seconds(1)).what(),
              HasSubstr("InitLauncher"));
  WorkerRecord returned = Started(0);
  returned.returned = absl::Seconds(1);
  EXPECT_THAT(TimedOut({returned}, {}, absl::Seconds(3)).what(),
              HasSubstr("rank 0 returned, but did not exit within 3s"));
}

}  // namespace
}  // namespace lockstep::internal::inline launch
