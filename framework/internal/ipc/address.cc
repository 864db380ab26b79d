#include "lockstep/internal/ipc/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline ipc {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int port, int type) {
  const addrinfo hints = {.ai_socktype = type};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &first);
  if (error != 0) {
    return absl::NotFoundError(absl::StrCat("cannot find the host \"", host,
                                            "\": ", gai_strerror(error)));
  }
  return Addresses(first, freeaddrinfo);
}

Endpoint ToEndpoint(const sockaddr* address) {
  char host[NI_MAXHOST];
  char port[NI_MAXSERV];
  if (address == nullptr ||
      getnameinfo(address, sizeof(sockaddr_storage), host, sizeof(host), port,
                  sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  // A dual-stack listener sees IPv4 addresses with this prefix.
  return {std::string(absl::StripPrefix(host, "::ffff:")), std::stoi(port)};
}

absl::StatusOr<Fd> ListenOn(const std::string& host, int port) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Addresses addresses,
                            Resolve(host, port, SOCK_STREAM));
  absl::Status status;
  for (const addrinfo* address = addresses.get(); address != nullptr;
       address = address->ai_next) {
    Fd fd(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    const int off = 0;
    setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    if (bind(fd.get(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(fd.get(), SOMAXCONN) == 0) {
      return fd;
    }
    if (errno == EADDRINUSE) {
      return absl::AlreadyExistsError(absl::StrCat(
          "port ", port, " is in use. Set MASTER_PORT to another one"));
    }
    status = absl::ErrnoToStatus(errno, "cannot listen for the other ranks");
  }
  return status;
}

}  // namespace

bool IsLoopback(const std::string& host) {
  in_addr address;
  return host == "::1" || absl::EqualsIgnoreCase(host, "localhost") ||
         (host.starts_with("127.") &&
          inet_pton(AF_INET, host.c_str(), &address) == 1);
}

absl::StatusOr<Fd> Listen(const std::string& host, int port) {
  if (IsLoopback(host)) return ListenOn(host, port);
  absl::StatusOr<Fd> both_families = ListenOn("::", port);
  if (both_families.ok() || absl::IsAlreadyExists(both_families.status())) {
    return both_families;
  }
  return ListenOn("0.0.0.0", port);
}

absl::StatusOr<std::string> AddressToward(const std::string& host) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Addresses addresses,
                            Resolve(host, 1, SOCK_DGRAM));
  for (const addrinfo* address = addresses.get(); address != nullptr;
       address = address->ai_next) {
    // Connecting a datagram socket only selects a route.
    const Fd fd(socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (connect(fd.get(), address->ai_addr, address->ai_addrlen) == 0)
      return OwnEndOf(fd).address;
  }
  return absl::UnavailableError(
      absl::StrCat("there is no route to the host \"", host, "\""));
}

absl::StatusOr<Fd> ConnectTo(const std::string& host, int port,
                             absl::Duration deadline) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Addresses addresses,
                            Resolve(host, port, SOCK_STREAM));
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr;
       address = address->ai_next) {
    Fd fd(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK,
                 0));
    error = connect(fd.get(), address->ai_addr, address->ai_addrlen) == 0
                ? 0
                : errno;
    if (error == EINPROGRESS) {
      pollfd done = {.fd = fd.get(), .events = POLLOUT};
      socklen_t size = sizeof(error);
      error = ETIMEDOUT;
      if (PollUntil({&done, 1}, deadline))
        getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    // If nothing listens on the port, the kernel may choose the same port for
    // our end, and connect the socket to itself.
    if (error == 0 && IsLoopback(host) && OwnEndOf(fd).port == port)
      error = ECONNREFUSED;
    if (error == 0) return fd;
  }
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot reach port ", port, " of ", host));
}

Endpoint OwnEndOf(const Fd& socket) {
  sockaddr_storage storage;
  auto* const own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  return getsockname(socket.get(), own, &size) == 0 ? ToEndpoint(own)
                                                    : Endpoint();
}

std::string InterfaceOf(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> all(first,
                                                             freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (ToEndpoint(each->ifa_addr).address == address) return each->ifa_name;
  }
  return "";
}

}  // namespace lockstep::internal::inline ipc
