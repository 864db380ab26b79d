#include "lockstep/harness/internal/common/memfd_payload.h"

#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline harness {
namespace {

// In a bundle, each payload is preceded by its size.
using Size = off_t;

absl::StatusOr<Size> SizeOf(const Fd& file) {
  struct stat status;
  if (fstat(file.get(), &status) != 0) {
    return absl::ErrnoToStatus(errno, "a payload did not arrive");
  }
  return status.st_size;
}

absl::Status ReadAt(const Fd& file, off_t& offset, void* data, Size size) {
  for (Size done = 0; done < size;) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(
        file.get(), static_cast<char*>(data) + done, size - done, offset));
    if (count <= 0) return absl::DataLossError("a payload cannot be read");
    done += count;
    offset += count;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Fd> MakePayload(std::string_view bytes) {
  Fd payload(memfd_create("lockstep-payload", MFD_CLOEXEC));
  if (!payload.valid())
    return absl::ErrnoToStatus(errno, "cannot make a payload");
  LOCKSTEP_RETURN_IF_ERROR(WriteAll(payload.get(), bytes));
  return payload;
}

absl::StatusOr<std::string> ReadPayload(const Fd& payload) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Size size, SizeOf(payload));
  if (size > Size{1000} << 20) {
    return absl::ResourceExhaustedError(
        "a check across nodes can compare at most 1,000 MiB of all ranks "
        "together");
  }
  std::string bytes(size, '\0');
  off_t offset = 0;
  LOCKSTEP_RETURN_IF_ERROR(ReadAt(payload, offset, bytes.data(), size));
  return bytes;
}

absl::StatusOr<Fd> Bundle(const std::vector<Fd>& payloads) {
  LOCKSTEP_ASSIGN_OR_RETURN(Fd bundle, MakePayload(""));
  for (const Fd& payload : payloads) {
    LOCKSTEP_ASSIGN_OR_RETURN(const Size size, SizeOf(payload));
    LOCKSTEP_RETURN_IF_ERROR(WriteAll(
        bundle.get(), {reinterpret_cast<const char*>(&size), sizeof(Size)}));
    for (off_t offset = 0; offset < size;) {
      if (TEMP_FAILURE_RETRY(sendfile(bundle.get(), payload.get(), &offset,
                                      size - offset)) <= 0) {
        return absl::ErrnoToStatus(errno, "cannot copy a payload");
      }
    }
  }
  return bundle;
}

absl::StatusOr<std::vector<std::string>> Unbundle(const Fd& bundle) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Size end, SizeOf(bundle));
  std::vector<std::string> payloads;
  for (off_t offset = 0; offset < end;) {
    Size size = 0;
    absl::Status status = ReadAt(bundle, offset, &size, sizeof(size));
    if (size < 0 || size > end - offset)
      return absl::DataLossError("a bundle is damaged");
    status.Update(
        ReadAt(bundle, offset, payloads.emplace_back(size, '\0').data(), size));
    if (!status.ok()) return status;
  }
  return payloads;
}

}  // namespace lockstep::internal::inline harness
