#include "lockstep/launch/internal/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "lockstep/launch/internal/free_memory.h"

namespace lockstep::internal::inline launch {
namespace {

constexpr size_t kAlignment = 64;

// Below this size, asking how much memory is free takes longer than the copy.
constexpr size_t kWorthAsking = size_t{1} << 20;

absl::Status OutOfMemory(size_t size, std::string_view reason) {
  return absl::ResourceExhaustedError(absl::StrCat(
      "out of shared memory: ", size, " bytes are needed, but ", reason));
}

// Checks the file size limit and the free memory. Beyond either, write() would
// not return an error: a signal would kill this process.
absl::Status CheckRoom(size_t size) {
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    return OutOfMemory(size,
                       absl::StrCat("the limit on file size (ulimit -f) is ",
                                    limit.rlim_cur, " bytes"));
  }
  const std::optional<int64_t> free =
      size < kWorthAsking ? std::nullopt : FreeMemory();
  if (free && std::cmp_greater(size, *free)) {
    return OutOfMemory(size, absl::StrCat("only ", *free, " are free"));
  }
  return absl::OkStatus();
}

}  // namespace

size_t SegmentBuilder::Add(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const size_t offset = (size_ + kAlignment - 1) / kAlignment * kAlignment;
  pieces_.push_back({offset, bytes});
  size_ = offset + bytes.size();
  return offset;
}

absl::StatusOr<Fd> SegmentBuilder::Build(Sharing sharing) const {
  if (absl::Status room = CheckRoom(size_); !room.ok()) return room;
  Fd segment(memfd_create("lockstep", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!segment.valid()) {
    return absl::ErrnoToStatus(errno, "cannot make shared memory");
  }
  for (const Piece& piece : pieces_) {
    lseek(segment.get(), static_cast<off_t>(piece.offset), SEEK_SET);
    const absl::Status written = WriteAll(segment.get(), piece.bytes);
    if (!written.ok()) {
      return OutOfMemory(size_,
                         absl::StrCat("the kernel says: ", written.message()));
    }
  }
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW |
                    (sharing == Sharing::kPrivate ? F_SEAL_WRITE : 0);
  if (fcntl(segment.get(), F_ADD_SEALS, seals) != 0) {
    return absl::ErrnoToStatus(errno, "cannot seal shared memory");
  }
  return segment;
}

absl::StatusOr<std::shared_ptr<Mapping>> Mapping::Of(Fd segment,
                                                     Sharing sharing) {
  const bool shared = sharing == Sharing::kShared;
  struct stat status;
  void* data = fstat(segment.get(), &status) != 0
                   ? MAP_FAILED
                   : mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE,
                          shared ? MAP_SHARED : MAP_PRIVATE, segment.get(), 0);
  if (data == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, "cannot map shared memory");
  }
  return std::shared_ptr<Mapping>(
      new Mapping(static_cast<char*>(data), status.st_size,
                  shared ? std::move(segment) : Fd()));
}

Mapping::Mapping(char* data, size_t size, Fd shared_segment)
    : data_(data), size_(size), shared_segment_(std::move(shared_segment)) {}

Mapping::~Mapping() { munmap(data_, size_); }

}  // namespace lockstep::internal::inline launch
