#include "lockstep/internal/ipc/port.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline ipc {
namespace {

template <typename Address>
absl::StatusOr<Fd> Bind(int family, const Address& address,
                        std::string_view what) {
  Fd fd(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (fd.valid() && bind(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                         sizeof(address)) == 0) {
    return fd;
  }
  if (errno == EADDRINUSE)
    return absl::AlreadyExistsError(absl::StrCat("the ", what, " is taken"));
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot reserve the ", what));
}

}  // namespace

absl::StatusOr<Fd> ReserveName(std::string_view what, uint32_t number) {
  // The name of an abstract Unix socket has exactly these properties.
  sockaddr_un name{.sun_family = AF_UNIX};
  absl::SNPrintF(name.sun_path + 1, sizeof(name.sun_path) - 1, "lockstep-%s-%d",
                 what, number);
  return Bind(AF_UNIX, name, what);
}

absl::StatusOr<ReservedPort> ReservedPort::Reserve() {
  constexpr int kCount = kLast - kFirst + 1;
  // Start at an arbitrary port. It must not be derived from the test's seed,
  // which concurrent tests share.
  const int64_t start = absl::ToInt64Nanoseconds(Uptime()) + getpid();
  for (int i = 0; i < kCount; ++i) {
    absl::StatusOr<ReservedPort> port =
        Reserve(kFirst + static_cast<int>((start + i) % kCount));
    if (!absl::IsAlreadyExists(port.status())) return port;
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("no port from ", kFirst, " to ", kLast, " is free"));
}

absl::StatusOr<ReservedPort> ReservedPort::Reserve(int port) {
  LOCKSTEP_ASSIGN_OR_RETURN(Fd reservation, ReserveName("port", port));

  // This socket never listens. Binding the wildcard address fails if the port
  // is in use on any address.
  const sockaddr_in any{.sin_family = AF_INET, .sin_port = htons(port)};
  LOCKSTEP_RETURN_IF_ERROR(Bind(AF_INET, any, "port").status());
  return ReservedPort(port, std::move(reservation));
}

}  // namespace lockstep::internal::inline ipc
