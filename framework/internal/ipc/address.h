// The addresses at which ranks on several machines reach each other.

#ifndef LOCKSTEP_INTERNAL_IPC_ADDRESS_H_
#define LOCKSTEP_INTERNAL_IPC_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// Whether `host` is "localhost" or a loopback address. Other names are not
// resolved, because a machine's own name may resolve to loopback there and to
// something else on its peers.
bool IsLoopback(const std::string& host);

// Listens on `host` if that is loopback, and otherwise on all addresses.
absl::StatusOr<Fd> Listen(const std::string& host, int port);

// Returns the local address from which this machine would reach `host`. No
// packet is sent to it.
absl::StatusOr<std::string> AddressToward(const std::string& host);

// Connects to `host` and returns a non-blocking TCP socket. Fails if Uptime()
// reaches `deadline` first.
absl::StatusOr<Fd> ConnectTo(const std::string& host, int port,
                             absl::Duration deadline);

struct Endpoint {
  std::string address;
  int port = 0;
};

// Returns the local end of `socket`, or an empty Endpoint if it has none.
Endpoint OwnEndOf(const Fd& socket);

// Returns the name of the interface that has `address`, or "" if none has.
std::string InterfaceOf(const std::string& address);

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_ADDRESS_H_
