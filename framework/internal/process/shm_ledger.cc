#include "lockstep/internal/process/shm_ledger.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline process {
namespace {

// The ledger holds "<inode> <name>\0" for each segment.
constexpr char kLedger[] = "shm";

}  // namespace

void AddToShmLedger(const std::filesystem::path& dir, std::string_view name,
                    int fd) {
  struct stat segment;
  if (fstat(fd, &segment) != 0) return;
  const Fd ledger(open((dir / kLedger).c_str(),
                       O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  WriteAll(ledger.get(), absl::StrCat(segment.st_ino, " ", name) + '\0')
      .IgnoreError();
}

void ClearShmLedger(const std::filesystem::path& dir) {
  std::ifstream ledger(dir / kLedger);
  if (!ledger) return;
  ino_t inode;
  std::string name;
  while (ledger >> inode && std::getline(ledger.ignore(), name, '\0')) {
    const std::string path = "/dev/shm/" + name;
    struct stat segment;
    if (lstat(path.c_str(), &segment) == 0 && segment.st_ino == inode) {
      unlink(path.c_str());
    }
  }
  unlink((dir / kLedger).c_str());
}

void RemoveOpenMpRegistration(pid_t pid) {
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", pid, "_", getuid())
             .c_str());
}

}  // namespace lockstep::internal::inline process
