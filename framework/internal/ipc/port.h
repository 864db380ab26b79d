// Reserves TCP ports, so that tests that run at the same time do not collide.

#ifndef LOCKSTEP_INTERNAL_IPC_PORT_H_
#define LOCKSTEP_INTERNAL_IPC_PORT_H_

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// Reserves a name until the result is closed or its owner dies. The name is
// shared by exactly the processes in this network namespace, whichever files
// they can see. Fails with AlreadyExists if another process holds it.
absl::StatusOr<Fd> ReserveName(std::string_view what, uint32_t number);

// A port that was free when it was reserved. While this object lives, no other
// ReservedPort in the same network namespace has the same number. The port
// itself is left unbound, so any code can bind it with any options. It is below
// the range that Linux by default uses for outgoing connections and for port 0.
class ReservedPort {
 public:
  static constexpr int kFirst = 15000;
  static constexpr int kLast = 28999;

  static absl::StatusOr<ReservedPort> Reserve();

  // Fails with AlreadyExists if `port` is reserved or in use.
  static absl::StatusOr<ReservedPort> Reserve(int port);

  int number() const { return number_; }

 private:
  ReservedPort(int number, Fd reservation)
      : number_(number), reservation_(std::move(reservation)) {}

  int number_;
  Fd reservation_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_PORT_H_
