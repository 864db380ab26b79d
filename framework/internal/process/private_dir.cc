#include "lockstep/internal/process/private_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline process {
namespace {

namespace fs = std::filesystem;

// A socket's path has at most 107 bytes. This leaves 30 for its own name,
// below two of our directories and one more.
constexpr size_t kLongestGoodParent = 36;

constexpr std::string_view kPrefix = "lockstep-";
constexpr std::string_view kLockFile = "lockstep-run.lock";

// Returns the candidates for the parent directory, the best first.
std::vector<fs::path> Parents() {
  std::vector<fs::path> parents;
  for (const char* variable : {"TEST_TMPDIR", "TMPDIR"}) {
    const char* value = std::getenv(variable);
    std::error_code error;
    if (value != nullptr && *value != '\0') {
      parents.push_back(fs::absolute(value, error));
    }
  }
  parents.emplace_back("/tmp");
  std::ranges::stable_partition(parents, [](const fs::path& parent) {
    return parent.native().size() <= kLongestGoodParent;
  });
  return parents;
}

// Returns an invalid Fd if the file cannot be opened or locked.
Fd OpenLocked(const fs::path& path, int flags) {
  Fd file(open(path.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (file.valid() && flock(file.get(), LOCK_EX | LOCK_NB) != 0) file.Reset();
  return file;
}

// Returns the contents of a lock file, which identify the host and the
// directory. A free lock proves nothing in a copy of the directory, or on
// another host, because a shared file system may not share its locks.
std::string Mark(const fs::path& dir) {
  utsname host;
  struct stat status;
  if (uname(&host) != 0 || lstat(dir.c_str(), &status) != 0) return "";
  return absl::StrCat(host.nodename, " ", status.st_ino, "\n");
}

bool HasMark(const Fd& lock, const fs::path& dir) {
  char text[256];
  const ssize_t size = read(lock.get(), text, sizeof(text));
  return size > 0 && std::string_view(text, size) == Mark(dir);
}

void Sweep(const fs::path& parent) {
  std::error_code error;
  for (fs::directory_iterator entry(parent, error), end; entry != end;
       entry.increment(error)) {
    const fs::path& dir = entry->path();
    struct stat status;
    if (!dir.filename().native().starts_with(kPrefix) ||
        lstat(dir.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != geteuid()) {
      continue;
    }
    if (const Fd lock = OpenLocked(dir / kLockFile, 0);
        lock.valid() && HasMark(lock, dir)) {
      ClearShmLedger(dir);
      RemoveTree(dir);
    }
  }
}

}  // namespace

void RemoveTree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (!error || !fs::is_directory(fs::symlink_status(path, error))) return;

  fs::permissions(path, fs::perms::owner_all, error);
  for (fs::directory_iterator entry(path, error), end; entry != end;
       entry.increment(error)) {
    RemoveTree(entry->path());
  }
  fs::remove(path, error);
}

absl::StatusOr<PrivateDir> PrivateDir::Make() {
  std::vector<std::string> problems;
  for (const fs::path& parent : Parents()) {
    absl::StatusOr<PrivateDir> dir = MakeIn(parent);
    if (dir.ok()) return dir;
    problems.emplace_back(dir.status().message());
  }
  return absl::UnavailableError(absl::StrCat(
      absl::StrJoin(problems, "; "), ". Set TMPDIR to a writable directory"));
}

absl::StatusOr<PrivateDir> PrivateDir::MakeAndSweep() {
  std::ranges::for_each(Parents(), Sweep);
  LOCKSTEP_ASSIGN_OR_RETURN(PrivateDir dir, Make());
  // The lock file gets its real name only once it is locked. Where locks do not
  // work it never does, and so no sweep removes the directory.
  const fs::path nameless = dir.path() / "new.lock";
  dir.lock_ = OpenLocked(nameless, O_CREAT);
  if (dir.lock_.valid() && WriteAll(dir.lock_.get(), Mark(dir.path())).ok()) {
    std::rename(nameless.c_str(), (dir.path() / kLockFile).c_str());
  }
  return dir;
}

absl::StatusOr<PrivateDir> PrivateDir::MakeIn(const fs::path& parent) {
  std::string path = parent / absl::StrCat(kPrefix, "XXXXXX");
  if (mkdtemp(path.data()) == nullptr) {
    const int error = errno;
    return absl::ErrnoToStatus(
        error, absl::StrCat("cannot make a directory in ", parent.native()));
  }
  return PrivateDir(path);
}

PrivateDir::~PrivateDir() {
  // Closing the lock first frees a file descriptor, which removal may need.
  lock_.Reset();
  if (!path_.empty()) RemoveTree(path_);
}

}  // namespace lockstep::internal::inline process
