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
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline ipc {
namespace {

struct Note {
  int64_t number = 0;
  std::vector<std::string> texts;
};

class ChannelTest : public testing::Test {
 protected:
  ChannelTest() { std::tie(near, far) = Channel::MakePair().value(); }

  Received<Note> Next() const { return far.Receive<Note>().value().value(); }

  Channel near;
  Channel far;
};

TEST_F(ChannelTest, HasMoreDescriptorsOnTheWayThanItsSoftLimit) {
  rlimit limit;
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = 32;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  const std::vector<int> fds(Channel::kMaxFds, STDERR_FILENO);
  for (int i = 0; i < 16; ++i) EXPECT_TRUE(near.Send<Note>({}, fds));
  RaiseOpenFileLimit();
}

TEST_F(ChannelTest, AnyMessageArrivesAsItWasSent) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<std::string> texts(random() % 9);
    for (std::string& text : texts) {
      text.resize(random() % 3 == 0 ? 0 : random() % 2000);
      for (char& byte : text) byte = static_cast<char>(random());
    }
    const auto number = static_cast<int64_t>(random());
    const absl::Duration before = Uptime();
    ASSERT_TRUE(near.Send<Note>({number, texts}));

    const Received<Note> received = Next();
    EXPECT_EQ(received.message.number, number);
    EXPECT_EQ(received.message.texts, texts);
    EXPECT_GE(received.time, before);
  }
}

TEST_F(ChannelTest, TakesTheLargestMessageAndRefusesALargerOne) {
  const std::string most(Channel::kMaxBytes - sizeof(uint32_t), 'x');
  EXPECT_FALSE(near.Send<std::string>(most + "y"));
  EXPECT_EQ(errno, EMSGSIZE);
  ASSERT_TRUE(near.Send<std::string>(most));
  EXPECT_EQ(far.Receive<std::string>().value().value().message, most);
}

TEST_F(ChannelTest, CarriesDescriptorsThatCloseOnExec) {
  const Pipe pipe = MakePipe().value();
  ASSERT_TRUE(near.Send<Note>({}, {pipe.write_end.get()}));
  const Received<Note> message = Next();
  ASSERT_EQ(message.fds.size(), 1);
  EXPECT_EQ(fcntl(message.fds[0].get(), F_GETFD), FD_CLOEXEC);

  ASSERT_TRUE(WriteAll(message.fds[0].get(), "z").ok());
  char byte = 0;
  EXPECT_EQ(read(pipe.read_end.get(), &byte, 1), 1);
  EXPECT_EQ(byte, 'z');
}

TEST_F(ChannelTest, ReturnsNothingAtTheDeadline) {
  const absl::Duration deadline = Uptime() + absl::Milliseconds(5);
  EXPECT_FALSE(far.Receive<Note>(deadline).value().has_value());
  EXPECT_GE(Uptime(), deadline);
}

TEST_F(ChannelTest, MessagesOutliveAPeerThatLeftMessagesUnread) {
  ASSERT_TRUE(far.Send<Note>({1}));
  ASSERT_TRUE(near.Send<Note>({2}));
  near.Close();
  EXPECT_EQ(Next().message.number, 2);
  EXPECT_TRUE(absl::IsOutOfRange(far.Receive<Note>().status()));
  EXPECT_FALSE(far.Send<Note>({3})) << "and there is no SIGPIPE";
}

TEST_F(ChannelTest, StrayBytesAreNoMessage) {
  for (const size_t size : {1, 500}) {
    ASSERT_TRUE(WriteAll(near.fd(), std::string(size, '\0')).ok());
    EXPECT_TRUE(absl::IsDataLoss(far.Receive<Note>().status())) << size;
  }
}

TEST_F(ChannelTest, RefusesAMessageOfAnotherType) {
  ASSERT_TRUE(near.Send<bool>(true));
  EXPECT_TRUE(absl::IsDataLoss(far.Receive<Note>().status()));
}

TEST_F(ChannelTest, ALimitedSendGivesUpOnAFullQueue) {
  near.LimitSendTime(absl::ZeroDuration());
  while (near.Send<Note>({0})) {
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
      for (int i = 0; i < kEach; ++i) EXPECT_TRUE(near.Send<Note>({i, {text}}));
    });
  }
  std::vector<int> counts(kThreads);
  for (int i = 0; i < kThreads * kEach; ++i) {
    const Note note = Next().message;
    const char thread = note.texts.at(0).at(0);
    EXPECT_EQ(note.number, counts.at(thread)++);
    EXPECT_TRUE(note.texts[0] == std::string(30'000, thread));
  }
}

}  // namespace
}  // namespace lockstep::internal::inline ipc
