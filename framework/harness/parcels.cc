#include "lockstep/harness/parcels.h"

#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace lockstep::internal {
namespace {

// In a bundle, each parcel follows its size.
using Size = off_t;

absl::StatusOr<Size> SizeOf(const Fd& file) {
  struct stat status;
  if (fstat(file.get(), &status) != 0) {
    return absl::ErrnoToStatus(errno, "a parcel did not arrive");
  }
  return status.st_size;
}

absl::Status ReadAt(const Fd& file, off_t& offset, void* data, Size size) {
  for (Size done = 0; done < size;) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(
        file.get(), static_cast<char*>(data) + done, size - done, offset));
    if (count <= 0) return absl::DataLossError("a parcel cannot be read");
    done += count;
    offset += count;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Fd> MakeParcel(std::string_view bytes) {
  Fd parcel(memfd_create("lockstep-parcel", MFD_CLOEXEC));
  if (!parcel.valid())
    return absl::ErrnoToStatus(errno, "cannot make a parcel");
  if (absl::Status status = WriteAll(parcel.get(), bytes); !status.ok()) {
    return status;
  }
  return parcel;
}

absl::StatusOr<std::string> ReadParcel(const Fd& parcel) {
  const absl::StatusOr<Size> size = SizeOf(parcel);
  if (!size.ok()) return size.status();
  if (*size > Size{1000} << 20) {
    return absl::ResourceExhaustedError(
        "a check across nodes can compare at most 1,000 MiB of all ranks "
        "together");
  }
  std::string bytes(*size, '\0');
  off_t offset = 0;
  if (absl::Status status = ReadAt(parcel, offset, bytes.data(), *size);
      !status.ok())
    return status;
  return bytes;
}

absl::StatusOr<Fd> Bundle(const std::vector<Fd>& parcels) {
  absl::StatusOr<Fd> bundle = MakeParcel("");
  if (!bundle.ok()) return bundle;
  for (const Fd& parcel : parcels) {
    const absl::StatusOr<Size> size = SizeOf(parcel);
    if (!size.ok()) return size.status();
    absl::Status status = WriteAll(
        bundle->get(), {reinterpret_cast<const char*>(&*size), sizeof(Size)});
    if (!status.ok()) return status;
    for (off_t offset = 0; offset < *size;) {
      if (TEMP_FAILURE_RETRY(sendfile(bundle->get(), parcel.get(), &offset,
                                      *size - offset)) <= 0) {
        return absl::ErrnoToStatus(errno, "cannot copy a parcel");
      }
    }
  }
  return bundle;
}

absl::StatusOr<std::vector<std::string>> Unbundle(const Fd& bundle) {
  const absl::StatusOr<Size> end = SizeOf(bundle);
  if (!end.ok()) return end.status();
  std::vector<std::string> parcels;
  for (off_t offset = 0; offset < *end;) {
    Size size = 0;
    absl::Status status = ReadAt(bundle, offset, &size, sizeof(size));
    if (size < 0 || size > *end - offset)
      return absl::DataLossError("a bundle is damaged");
    status.Update(
        ReadAt(bundle, offset, parcels.emplace_back(size, '\0').data(), size));
    if (!status.ok()) return status;
  }
  return parcels;
}

}  // namespace lockstep::internal
