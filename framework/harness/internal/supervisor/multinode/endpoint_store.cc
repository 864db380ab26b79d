#include "lockstep/harness/internal/supervisor/multinode/endpoint_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/ipc/address.h"
#include "lockstep/internal/ipc/port.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline multinode {
namespace {

constexpr char kKey[] = "lockstep/endpoint";

absl::Status StoreError(const Cluster& place) {
  return absl::UnavailableError(absl::StrCat(
      "the TCPStore at port ", place.master_port, " of ", place.master_address,
      " failed: ", DescribeCurrentException().message));
}

}  // namespace

absl::StatusOr<EndpointStore> EndpointStore::Open(
    const Cluster& place, const std::filesystem::path& dir) {
  LOCKSTEP_RETURN_IF_ERROR(AddressToward(place.master_address).status());
  if (dir.empty() && linked_adapter != nullptr) return EndpointStore(place, "");
  if (dir.empty()) {
    return absl::FailedPreconditionError(
        "a program without LibTorch has no TCPStore through which its nodes "
        "could meet. Name a directory that they share with "
        "--lockstep_cluster_dir");
  }
  if (std::error_code ignored; !std::filesystem::is_directory(dir, ignored)) {
    return absl::NotFoundError(
        absl::StrCat("--lockstep_cluster_dir names ", dir.native(),
                     ", which is no directory on this node"));
  }
  // All jobs of mpirun have the same port, unless the user gives one.
  const char* mpi_job =
      place.kind == ClusterKind::kMpi ? std::getenv("PMIX_NAMESPACE") : nullptr;
  const absl::crc32c_t job = absl::ComputeCrc32c(
      absl::StrCat(place.master_address, " ", place.master_port, " ",
                   absl::NullSafeStringView(mpi_job)));
  return EndpointStore(
      place,
      dir / absl::StrCat("lockstep-", absl::Hex(static_cast<uint32_t>(job)),
                         ".endpoint"));
}

absl::StatusOr<Fd> EndpointStore::Claim() const {
  // With a TCPStore, its port already keeps other jobs out.
  if (file_.empty()) return Fd();
  // A name on this host is enough, because node 0 of either job runs on the
  // master's host.
  absl::StatusOr<Fd> claim = ReserveName(
      "endpoint", static_cast<uint32_t>(
                      absl::ComputeCrc32c(file_.lexically_normal().native())));
  if (!absl::IsAlreadyExists(claim.status())) return claim;
  return absl::AlreadyExistsError(absl::StrCat(
      "another job meets in ", file_.parent_path().native(),
      " with the same MASTER_ADDR and MASTER_PORT, and could take this one's "
      "nodes. Give each job its own MASTER_PORT"));
}

absl::Status EndpointStore::Put(const LeaderEndpoint& endpoint) const {
  const std::string text =
      absl::StrCat(endpoint.port, " ", endpoint.token, "\n");
  if (file_.empty()) {
    try {
      linked_adapter->Publish(place_, kKey, text);
      return absl::OkStatus();
    } catch (...) {
      return StoreError(place_);
    }
  }
  Clear();
  const Fd file(
      open(file_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid())
    return absl::ErrnoToStatus(errno, "cannot write " + file_.native());
  return WriteAll(file.get(), text);
}

void EndpointStore::Clear() const {
  if (!file_.empty()) unlink(file_.c_str());
}

absl::StatusOr<std::string> EndpointStore::Read() const {
  if (!file_.empty()) {
    // Opening the directory makes NFS forget that the file was missing.
    const Fd dir(open(file_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
    std::string text;
    std::getline(std::ifstream(file_), text);
    return text;
  }
  // We try to connect first, because LibTorch would fill the log while nobody
  // listens.
  LOCKSTEP_RETURN_IF_ERROR(ConnectTo(place_.master_address, place_.master_port,
                                     Uptime() + absl::Seconds(2))
                               .status());
  try {
    return linked_adapter->LookUp(place_, kKey);
  } catch (...) {
    return StoreError(place_);
  }
}

absl::StatusOr<LeaderEndpoint> EndpointStore::Get() const {
  LOCKSTEP_ASSIGN_OR_RETURN(const std::string text, Read());
  LeaderEndpoint endpoint;
  if (std::istringstream(text) >> endpoint.port >> endpoint.token)
    return endpoint;
  return absl::NotFoundError("node 0 has published no address in " +
                             (file_.empty() ? "the TCPStore" : file_.native()));
}

}  // namespace lockstep::internal::inline multinode
