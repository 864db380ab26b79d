// Temporary directories that only this user can enter.

#ifndef LOCKSTEP_INTERNAL_PROCESS_PRIVATE_DIR_H_
#define LOCKSTEP_INTERNAL_PROCESS_PRIVATE_DIR_H_

#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline process {

// Removes `path` and all below it, even what its owner made unreadable. Never
// follows a symbolic link.
void RemoveTree(const std::filesystem::path& path);

class PrivateDir {
 public:
  // Makes a directory under the first of $TEST_TMPDIR, $TMPDIR and /tmp that
  // works. It prefers a path so short that a socket's path fits below it.
  static absl::StatusOr<PrivateDir> Make();

  // Like Make(), for a directory that SIGKILL may leave behind. The directory
  // holds a lock file, which stays locked as long as this process or a fork of
  // it lives. First removes this user's directories on this host whose lock is
  // free, and the shared memory in their ledgers.
  static absl::StatusOr<PrivateDir> MakeAndSweep();

  static absl::StatusOr<PrivateDir> MakeIn(const std::filesystem::path& parent);

  PrivateDir(PrivateDir&& other) noexcept
      : path_(std::exchange(other.path_, {})), lock_(std::move(other.lock_)) {}
  PrivateDir& operator=(PrivateDir&&) = delete;
  ~PrivateDir();

  // The path is absolute.
  const std::filesystem::path& path() const { return path_; }

 private:
  explicit PrivateDir(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;
  Fd lock_;
};

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_PRIVATE_DIR_H_
