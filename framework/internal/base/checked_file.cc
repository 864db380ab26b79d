#include "lockstep/internal/base/checked_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline base {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestHeader = 128;

uint32_t Checksum(std::string_view contents) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(contents));
}

absl::Status Replace(const fs::path& path, const fs::path& partial,
                     std::string_view header, std::string_view contents) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    return absl::ErrnoToStatus(error.value(), "cannot make its folder");

  const Fd file(
      open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return absl::ErrnoToStatus(errno, "cannot create a file");
  for (const std::string_view bytes : {header, contents}) {
    LOCKSTEP_RETURN_IF_ERROR(WriteAll(file.get(), bytes));
  }
  if (fsync(file.get()) != 0 ||
      std::rename(partial.c_str(), path.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot put it in place");
  }
  // Ignore errors: not every file system can sync a folder, and the file is
  // complete either way.
  fsync(Fd(open(folder.c_str(), O_RDONLY | O_CLOEXEC)).get());
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteCheckedFile(const fs::path& path, const FileFormat& format,
                              std::string_view contents) {
  const fs::path partial =
      absl::StrCat(path.native(), ".", gettid(), "-",
                   absl::ToInt64Nanoseconds(Uptime()), ".partial");
  absl::Status status =
      Replace(path, partial,
              absl::StrCat(format.kind, " ", format.version, " ",
                           contents.size(), " ", Checksum(contents), "\n"),
              contents);
  if (status.ok()) return status;
  unlink(partial.c_str());
  return absl::UnavailableError(
      absl::StrCat(path.native(), " was not saved: ", status.message()));
}

absl::StatusOr<std::string> ReadCheckedFile(const fs::path& path,
                                            const FileFormat& format) {
  const auto refuse = [&](const auto&... problem) {
    return absl::DataLossError(absl::StrCat(path.native(), problem...));
  };
  std::error_code error;
  const uintmax_t file_size = fs::file_size(path, error);
  if (error) return refuse(" cannot be read: ", error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file)
    return absl::ErrnoToStatus(errno, path.native() + " cannot be read");

  char header[kLongestHeader] = {};
  file.getline(header, sizeof(header));
  const std::vector<std::string_view> words = absl::StrSplit(header, ' ');
  if (words[0] != format.kind)
    return refuse(" is not a ", format.kind, " file");
  int version = 0;
  if (words.size() > 1 && absl::SimpleAtoi(words[1], &version) &&
      version > format.version) {
    return refuse(" has version ", version,
                  " of its format, and this Lockstep reads up to ",
                  format.version, ". Use a newer one");
  }
  uint64_t size;
  uint32_t checksum;
  if (!file.good() || words.size() != 4 || version < 1 ||
      !absl::SimpleAtoi(words[2], &size) ||
      !absl::SimpleAtoi(words[3], &checksum)) {
    return refuse(" is damaged in its first line");
  }
  if (const uintmax_t present = file_size - file.gcount(); present != size) {
    return refuse(present < size ? " is truncated" : " is damaged", ": it has ",
                  present, " bytes of data, and should have ", size);
  }
  std::string contents(size, '\0');
  file.read(contents.data(), static_cast<std::streamsize>(size));
  if (!file || Checksum(contents) != checksum)
    return refuse(" is damaged: its checksum is wrong");
  return contents;
}

}  // namespace lockstep::internal::inline base
