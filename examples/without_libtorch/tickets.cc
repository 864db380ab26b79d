#include "tickets.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "lockstep/faults/point.h"

namespace example {

int DrawTicket(const std::filesystem::path& counter) {
  const int fd = open(counter.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  int ticket = 0;
  bool ok = fd >= 0 && flock(fd, LOCK_EX) == 0 &&
            pread(fd, &ticket, sizeof ticket, 0) >= 0;

  // A test can hold or kill a process here. Outside a test it does nothing.
  lockstep::FaultPoint("read");

  ++ticket;
  ok = ok && pwrite(fd, &ticket, sizeof ticket, 0) == sizeof ticket;
  const int error = errno;
  close(fd);
  if (!ok) throw std::system_error(error, std::generic_category(), counter);
  return ticket;
}

}  // namespace example
