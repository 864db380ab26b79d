#include "lockstep/internal/ipc/doorbell.h"

#include <atomic>
#include <thread>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline ipc {
namespace {

class DoorbellTest : public testing::Test {
 protected:
  Doorbell Open() const { return Doorbell::Open(dir_.path() / "bell").value(); }

 private:
  const PrivateDir dir_ = PrivateDir::Make().value();
};

// A lost ring leaves both sides waiting for ever.
TEST_F(DoorbellTest, NoRingIsLostBetweenTwoMappings) {
  constexpr int kTurns = 4000;
  std::atomic<int> turn = 0;
  const auto play = [&](int first) {
    const Doorbell bell = Open();
    for (int mine = first; mine < kTurns; mine += 2) {
      EXPECT_TRUE(bell.WaitUntil([&] { return turn == mine; },
                                 absl::InfiniteDuration()));
      ++turn;
      bell.Ring();
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  EXPECT_EQ(turn, kTurns);
}

TEST_F(DoorbellTest, GivesUpAtTheLimit) {
  EXPECT_FALSE(Open().WaitUntil([] { return false; }, absl::Milliseconds(2)));
  EXPECT_TRUE(Open().WaitUntil([] { return true; }, absl::ZeroDuration()));
}

TEST_F(DoorbellTest, NamesAFileThatItCannotUse) {
  EXPECT_THAT(Doorbell::Open("/no/such").status().message(),
              testing::HasSubstr("cannot use /no/such"));
}

}  // namespace
}  // namespace lockstep::internal::inline ipc
