#include "lockstep/runif/internal/gpu_lease.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline runif {
namespace {

// We poll, because fcntl() can neither wait with a deadline nor wait for any
// one of several locks.
constexpr absl::Duration kLookInterval = absl::Milliseconds(5);

// Each GPU has two bytes in the file. Its user locks one, and the next process
// in the queue locks the other. Programs built with different releases share
// the file, so these offsets must never change.
off_t UseByte(const Gpu& gpu) {
  return (off_t{1} << 40) +
         2 * off_t{static_cast<uint32_t>(absl::ComputeCrc32c(gpu.id))};
}
off_t TurnByte(const Gpu& gpu) { return UseByte(gpu) + 1; }

int SetLock(const Fd& file, int16_t type, off_t byte, off_t length = 1) {
  struct flock lock = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = length};
  return fcntl(file.get(), F_OFD_SETLK, &lock);
}

absl::StatusOr<bool> TryLock(const Fd& file, off_t byte) {
  if (SetLock(file, F_WRLCK, byte) == 0) return true;
  if (errno == EAGAIN || errno == EACCES) return false;
  return absl::ErrnoToStatus(errno, "cannot lock the file of the GPU leases");
}

absl::StatusOr<Fd> Open(std::string path) {
  if (path.empty()) {
    constexpr char kDriver[] = "/dev/nvidiactl";
    path = access(kDriver, R_OK | W_OK) == 0 ? kDriver : "/dev/null";
  }
  Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (file.valid()) return file;
  return absl::ErrnoToStatus(
      errno, absl::StrCat("cannot open ", path, " to lease GPUs"));
}

// Locks `count` GPUs and returns their names. If too few are free, locks none
// and returns an empty list.
absl::StatusOr<std::vector<std::string>> TryToUse(
    const Fd& file, const std::vector<Gpu>& candidates, int count) {
  std::vector<std::string> names;
  for (const Gpu& gpu : candidates) {
    LOCKSTEP_ASSIGN_OR_RETURN(const bool locked, TryLock(file, UseByte(gpu)));
    if (locked) names.push_back(gpu.name);
    if (std::ssize(names) == count) return names;
  }
  for (const Gpu& gpu : candidates) SetLock(file, F_UNLCK, UseByte(gpu));
  return std::vector<std::string>();
}

}  // namespace

std::vector<Gpu> GpusOf(const Machine& machine, const char* visible) {
  // The driver stops at the first entry that names no GPU.
  const std::vector<std::string> entries = absl::StrSplit(
      absl::NullSafeStringView(visible), ',', absl::SkipWhitespace());
  std::vector<Gpu> gpus;
  for (int i = 0; i < machine.gpus; ++i) {
    const std::string name =
        std::ssize(entries) >= machine.gpus
            ? std::string(absl::StripAsciiWhitespace(entries[i]))
            : absl::StrCat(i);
    const std::string& uuid = std::ssize(machine.gpu_uuids) >= machine.gpus
                                  ? machine.gpu_uuids[i]
                                  : name;
    // An index would mean another GPU in a rank with another CUDA_DEVICE_ORDER.
    if (uuid.starts_with("GPU-") || uuid.starts_with("MIG-")) {
      gpus.push_back({.name = uuid,
                      .id = absl::StrReplaceAll(uuid.substr(4), {{"-", ""}})});
    } else {
      gpus.push_back({.name = name, .id = uuid});
    }
  }
  return gpus;
}

absl::StatusOr<GpuLease> GpuLease::Take(
    const std::string& file, const std::vector<Gpu>& candidates, int count,
    absl::FunctionRef<absl::Status()> may_wait) {
  if (count < 1 || count > std::ssize(candidates)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot lease ", count, " of ", candidates.size(), " GPUs"));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(Fd opened, Open(file));
  GpuLease lease(std::move(opened));

  // All processes lock the turn bytes in the same order, and a process that is
  // using a GPU waits for nothing. So there is no deadlock, and small tests
  // cannot starve a large one.
  std::set<off_t> turns;
  for (const Gpu& gpu : candidates) turns.insert(TurnByte(gpu));
  for (auto turn = turns.begin(); lease.names_.empty();) {
    if (turn != turns.end()) {
      LOCKSTEP_ASSIGN_OR_RETURN(const bool locked, TryLock(lease.file_, *turn));
      if (locked) {
        ++turn;
        continue;
      }
    } else {
      LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                                TryToUse(lease.file_, candidates, count));
      lease.names_ = absl::StrJoin(names, ",");
      if (!names.empty()) break;
    }
    LOCKSTEP_RETURN_IF_ERROR(may_wait());
    absl::SleepFor(kLookInterval);
  }
  for (const off_t turn : turns) SetLock(lease.file_, F_UNLCK, turn);
  return lease;
}

GpuLease::~GpuLease() {
  // Closing the file is not enough while a forked child still has it open.
  if (file_.valid()) SetLock(file_, F_UNLCK, 0, /*length=*/0);
}

}  // namespace lockstep::internal::inline runif
