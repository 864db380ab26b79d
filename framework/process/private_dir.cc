#include "lockstep/process/private_dir.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

// A socket's path has at most 107 bytes. This leaves 30 for its own name,
// below two of our directories and one more.
constexpr size_t kLongestGoodParent = 36;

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

  std::vector<std::string> problems;
  for (const fs::path& parent : parents) {
    absl::StatusOr<PrivateDir> dir = MakeIn(parent);
    if (dir.ok()) return dir;
    problems.emplace_back(dir.status().message());
  }
  return absl::UnavailableError(absl::StrCat(
      absl::StrJoin(problems, "; "), ". Set TMPDIR to a writable directory"));
}

absl::StatusOr<PrivateDir> PrivateDir::MakeIn(const fs::path& parent) {
  std::string path = parent / "lockstep-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) {
    const int error = errno;
    return absl::ErrnoToStatus(
        error, absl::StrCat("cannot make a directory in ", parent.native()));
  }
  return PrivateDir(path);
}

PrivateDir::~PrivateDir() {
  if (!path_.empty()) RemoveTree(path_);
}

}  // namespace lockstep::internal
