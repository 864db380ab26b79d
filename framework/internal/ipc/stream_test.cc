#include "lockstep/internal/ipc/stream.h"

#include <sys/socket.h>

#include <random>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/ipc/address.h"

namespace lockstep::internal::inline ipc {
namespace {

using ::testing::HasSubstr;

std::optional<std::string> Await(Stream& stream,
                                 size_t limit = Stream::kMaxBytes) {
  while (true) {
    if (std::optional<std::string> message = stream.Next(limit)) return message;
    if (!stream.status().ok()) return std::nullopt;
    pollfd fd = {.fd = stream.socket().get(), .events = POLLIN};
    PollUntil({&fd, 1}, absl::InfiniteDuration());
  }
}

class Streams : public testing::Test {
 protected:
  const Fd listener_ = Listen("127.0.0.1", 0).value();
  Stream near_{
      ConnectTo("127.0.0.1", OwnEndOf(listener_).port, absl::InfiniteDuration())
          .value(),
      absl::Minutes(1)};
  Stream far_{Fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)),
              absl::Minutes(1)};
};

TEST_F(Streams, CarryMessagesOfAnySizeBothWaysAtOnce) {
  std::minstd_rand random(1);
  std::vector<std::string> messages = {"", std::string(size_t{20} << 20, 'x')};
  for (int i = 0; i < 300; ++i)
    messages.emplace_back(random() % (size_t{1} << random() % 18),
                          static_cast<char>(i));
  const auto talk = [&](Stream& stream) {
    for (const std::string& message : messages) stream.Send(message);
    for (const std::string& message : messages)
      ASSERT_TRUE(Await(stream) == message);
  };
  const std::jthread other([&] { talk(far_); });
  talk(near_);
}

TEST_F(Streams, DeliverWhatCameBeforeTheEnd) {
  near_.Send("last words");
  near_.Fail(absl::CancelledError(""));
  EXPECT_EQ(Await(far_), "last words");
  EXPECT_EQ(Await(far_), std::nullopt);
  EXPECT_THAT(far_.status().message(), HasSubstr("ended"));
}

TEST_F(Streams, RefuseALongMessageByItsSizeAlone) {
  ASSERT_TRUE(WriteAll(near_.socket().get(), "GET / HTTP/1.1").ok());
  EXPECT_EQ(Await(far_, 1000), std::nullopt);
  EXPECT_TRUE(absl::IsResourceExhausted(far_.status()));
}

TEST_F(Streams, GiveUpOnAPeerThatTakesNothing) {
  near_.SetTimeout(absl::Milliseconds(100));
  near_.Send(std::string(size_t{64} << 20, 'x'));
  EXPECT_FALSE(near_.status().ok());
}

TEST(InterfaceOf, FindsLoopback) {
  EXPECT_EQ(InterfaceOf("127.0.0.1"), "lo");
  EXPECT_EQ(InterfaceOf("no address"), "");
}

}  // namespace
}  // namespace lockstep::internal::inline ipc
