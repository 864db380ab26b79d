// TCP ports that tests running side by side do not take from each other.

#ifndef LOCKSTEP_INTERNAL_IPC_PORT_H_
#define LOCKSTEP_INTERNAL_IPC_PORT_H_

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// Holds a name among exactly the processes that share this one's ports,
// whatever files they see, until the result is closed or its owner dies. Fails
// with AlreadyExists if another holds it.
absl::StatusOr<Fd> ClaimName(std::string_view what, uint32_t number);

// A port that was free, and that no other ReservedPort on this machine's
// network has while this one lives. The port itself is left unbound, so any
// code can bind it with any options. It lies below the range from which Linux
// by default picks ports for connections and for port 0.
class ReservedPort {
 public:
  static constexpr int kFirst = 15000;
  static constexpr int kLast = 28999;

  static absl::StatusOr<ReservedPort> Reserve();

  // Fails with AlreadyExists if `port` is reserved or in use.
  static absl::StatusOr<ReservedPort> Reserve(int port);

  int number() const { return number_; }

 private:
  ReservedPort(int number, Fd claim)
      : number_(number), claim_(std::move(claim)) {}

  int number_;
  Fd claim_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_PORT_H_
