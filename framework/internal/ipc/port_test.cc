#include "lockstep/internal/ipc/port.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <set>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::internal::inline ipc {
namespace {

Fd BindOnLoopback(int port) {
  Fd fd(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(port),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (bind(fd.get(), generic, sizeof(address)) != 0) fd.Reset();
  return fd;
}

TEST(ReservedPort, IsNeverGivenTwice) {
  std::vector<ReservedPort> ports;
  std::set<int> numbers;
  // With this many ports, random choice would almost always repeat one.
  while (ports.size() < 500) {
    ports.push_back(ReservedPort::Reserve().value());
    numbers.insert(ports.back().number());
  }
  EXPECT_EQ(numbers.size(), ports.size());
  EXPECT_GE(*numbers.begin(), ReservedPort::kFirst);
  EXPECT_LE(*numbers.rbegin(), ReservedPort::kLast);
}

TEST(ReservedPort, CanBeBoundWithoutAnyOption) {
  const ReservedPort port = ReservedPort::Reserve().value();
  EXPECT_TRUE(BindOnLoopback(port.number()).valid());
}

TEST(ReservedPort, IsNotOneInUse) {
  Fd user;
  int number = 0;
  {
    const ReservedPort port = ReservedPort::Reserve().value();
    number = port.number();
    user = BindOnLoopback(number);
  }
  EXPECT_TRUE(absl::IsAlreadyExists(ReservedPort::Reserve(number).status()));
}

}  // namespace
}  // namespace lockstep::internal::inline ipc
