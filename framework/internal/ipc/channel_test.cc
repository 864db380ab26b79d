#include "lockstep/internal/ipc/channel.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline ipc {
namespace {

using ::testing::ElementsAre;

class ChannelTest : public testing::Test {
 protected:
  ChannelTest() { std::tie(near, far) = Channel::MakePair().value(); }

  Message Next() const { return far.Receive().value().value(); }

  Channel near;
  Channel far;
};

TEST_F(ChannelTest, HasMoreDescriptorsOnTheWayThanItsSoftLimit) {
  rlimit limit;
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = 32;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  const std::vector<int> fds(Channel::kMaxFds, STDERR_FILENO);
  for (int i = 0; i < 16; ++i) EXPECT_TRUE(near.Send(1, 0, {}, fds));
  RaiseOpenFileLimit();
}

TEST_F(ChannelTest, AnyMessageArrivesAsItWasSent) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<std::string> texts(random() % (Channel::kMaxTexts + 1));
    for (std::string& text : texts) {
      text.resize(random() % 3 == 0 ? 0 : random() % 2000);
      for (char& byte : text) byte = static_cast<char>(random());
    }
    const auto number = static_cast<int64_t>(random());
    const absl::Duration before = Uptime();
    ASSERT_TRUE(
        near.Send(round, number,
                  std::vector<std::string_view>(texts.begin(), texts.end())));

    const Message message = Next();
    EXPECT_EQ(message.type, round);
    EXPECT_EQ(message.number, number);
    EXPECT_EQ(message.texts, texts);
    EXPECT_EQ(message.text(texts.size()), "");
    EXPECT_GE(message.time, before);
  }
}

TEST_F(ChannelTest, TakesTheLargestMessageAndRefusesALargerOne) {
  const std::string most(Channel::kMaxBytes, 'x');
  EXPECT_FALSE(near.Send(1, 0, {most, "y"}));
  EXPECT_EQ(errno, EMSGSIZE);
  ASSERT_TRUE(near.Send(2, 0, {most}));
  EXPECT_THAT(Next().texts, ElementsAre(most));
}

TEST_F(ChannelTest, CarriesDescriptorsThatCloseOnExec) {
  const Pipe pipe = MakePipe().value();
  ASSERT_TRUE(near.Send(0, 0, {}, {pipe.write_end.get()}));
  const Message message = Next();
  ASSERT_EQ(message.fds.size(), 1);
  EXPECT_EQ(fcntl(message.fds[0].get(), F_GETFD), FD_CLOEXEC);

  ASSERT_TRUE(WriteAll(message.fds[0].get(), "z").ok());
  char byte = 0;
  EXPECT_EQ(read(pipe.read_end.get(), &byte, 1), 1);
  EXPECT_EQ(byte, 'z');
}

TEST_F(ChannelTest, ReturnsNothingAtTheDeadline) {
  const absl::Duration deadline = Uptime() + absl::Milliseconds(5);
  EXPECT_FALSE(far.Receive(deadline).value().has_value());
  EXPECT_GE(Uptime(), deadline);
}

TEST_F(ChannelTest, LastWordsOutliveAPeerThatLeftMessagesUnread) {
  ASSERT_TRUE(far.Send(1));
  ASSERT_TRUE(near.Send(2));
  near.Close();
  EXPECT_EQ(Next().type, 2);
  EXPECT_TRUE(absl::IsOutOfRange(far.Receive().status()));
  EXPECT_FALSE(far.Send(3)) << "and there is no SIGPIPE";
}

TEST_F(ChannelTest, StrayBytesAreNoMessage) {
  for (const size_t size : {1, 500}) {
    ASSERT_TRUE(WriteAll(near.fd(), std::string(size, '\0')).ok());
    EXPECT_TRUE(absl::IsDataLoss(far.Receive().status())) << size;
  }
}

TEST_F(ChannelTest, ALimitedSendGivesUpOnAFullQueue) {
  near.LimitSendTime(absl::ZeroDuration());
  while (near.Send(0)) {
  }
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(ChannelTest, MessagesOfSeveralThreadsStayWholeAndInOrder) {
  constexpr int kThreads = 4;
  constexpr int kEach = 200;
  std::vector<std::jthread> threads(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    threads[t] = std::jthread([this, t] {
      const std::string text(30'000, static_cast<char>(t));
      for (int i = 0; i < kEach; ++i) EXPECT_TRUE(near.Send(t, i, {text}));
    });
  }
  std::vector<int> counts(kThreads);
  for (int i = 0; i < kThreads * kEach; ++i) {
    const Message message = Next();
    EXPECT_EQ(message.number, counts.at(message.type)++);
    EXPECT_TRUE(message.text(0) ==
                std::string(30'000, static_cast<char>(message.type)));
  }
}

}  // namespace
}  // namespace lockstep::internal::inline ipc
