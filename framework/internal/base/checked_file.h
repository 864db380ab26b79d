// Writes files atomically, with a checksum that reveals truncation and damage.
//
// The first line is "<kind> <version> <size> <CRC32C>\n". The numbers are
// decimal, and the size and checksum are those of the contents that follow.

#ifndef LOCKSTEP_INTERNAL_BASE_CHECKED_FILE_H_
#define LOCKSTEP_INTERNAL_BASE_CHECKED_FILE_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep::internal::inline base {

struct FileFormat {
  std::string_view kind;  // One word.
  int version;            // The one to write, and the newest to read.
};

// Writes the file, and creates its parent folders if necessary. Even if the
// call fails, or the process or the machine dies, `path` has either its old
// contents or all of the new ones.
absl::Status WriteCheckedFile(const std::filesystem::path& path,
                              const FileFormat& format,
                              std::string_view contents);

absl::StatusOr<std::string> ReadCheckedFile(const std::filesystem::path& path,
                                            const FileFormat& format);

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_CHECKED_FILE_H_
