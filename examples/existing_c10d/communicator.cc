#include "communicator.h"

#include <netdb.h>
#include <sys/socket.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "lockstep/groups/checked.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace example {
namespace {

using Gloo = c10d::ProcessGroupGloo;

const char* Variable(const char* name) {
  const char* value = std::getenv(name);
  TORCH_CHECK(value != nullptr, name, " is not set");
  return value;
}

// Left to itself, a TCPStore listens on all interfaces.
int ListenAt(const char* host, const char* port) {
  const addrinfo tcp = {.ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  TORCH_CHECK(getaddrinfo(host, port, &tcp, &address) == 0, "no host ", host);
  const int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const bool listens = bind(fd, address->ai_addr, address->ai_addrlen) == 0 &&
                       listen(fd, SOMAXCONN) == 0;
  freeaddrinfo(address);
  TORCH_CHECK(listens, "cannot listen at ", host, ":", port);
  return fd;
}

}  // namespace

Communicator::Communicator() {
  const int rank = std::stoi(Variable("RANK"));
  const int size = std::stoi(Variable("WORLD_SIZE"));
  const char* host = Variable("MASTER_ADDR");
  const char* port = Variable("MASTER_PORT");

  c10d::TCPStoreOptions meeting;
  meeting.port = static_cast<uint16_t>(std::stoi(port));
  meeting.isServer = rank == 0;
  meeting.numWorkers = size;
  if (rank == 0) meeting.masterListenFd = ListenAt(host, port);
  const auto store = c10::make_intrusive<c10d::TCPStore>(host, meeting);

  const auto options = Gloo::Options::create();
  options->devices.push_back(
      Gloo::createDeviceForInterface(Variable("GLOO_SOCKET_IFNAME")));
  backend_ = c10::make_intrusive<Gloo>(store, rank, size, options);

  // The one line that Lockstep adds. Outside a test it does nothing.
  backend_ = lockstep::Checked(backend_, "world");
}

at::Tensor Communicator::Mean(const at::Tensor& values) {
  std::vector<at::Tensor> sum = {values.clone()};
  backend_->allreduce(sum)->wait();
  return sum[0] / size();
}

void Communicator::Barrier() { backend_->barrier()->wait(); }

}  // namespace example
