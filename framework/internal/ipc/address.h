// The addresses at which ranks on several machines reach each other.

#ifndef LOCKSTEP_INTERNAL_IPC_ADDRESS_H_
#define LOCKSTEP_INTERNAL_IPC_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// Whether `host` is spelt as loopback. A machine's own name may resolve to
// loopback there and to something else on its peers, so names do not count.
bool IsLoopback(const std::string& host);

// Listens on `host` if that is loopback, and otherwise on all addresses.
absl::StatusOr<Fd> Listen(const std::string& host, int port);

// The address of this machine from which `host` is reached. Sends it nothing.
absl::StatusOr<std::string> AddressToward(const std::string& host);

// A TCP connection that does not block, unless Uptime() reaches `deadline`
// first.
absl::StatusOr<Fd> ConnectTo(const std::string& host, int port,
                             absl::Duration deadline);

struct Endpoint {
  std::string address;
  int port = 0;
};

// This machine's end of `socket`. Empty if it has none.
Endpoint OwnEndOf(const Fd& socket);

// The name of the interface that has `address`, or nothing.
std::string InterfaceOf(const std::string& address);

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_ADDRESS_H_
