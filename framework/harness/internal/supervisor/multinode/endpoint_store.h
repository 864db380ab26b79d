// The place where node 0 of a cluster publishes how to reach it. That is a file
// under --lockstep_cluster_dir, or else a key in the master's TCPStore.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_ENDPOINT_STORE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_ENDPOINT_STORE_H_

#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline multinode {

struct LeaderEndpoint {
  int port = 0;
  std::string token;
};

class EndpointStore {
 public:
  // Uses the TCPStore if `dir` is empty. Fails if the place cannot be used.
  static absl::StatusOr<EndpointStore> Open(const Cluster& place,
                                            const std::filesystem::path& dir);

  // Reserves the store for as long as the result is open. Fails if node 0 of
  // another job has reserved it.
  absl::StatusOr<Fd> Claim() const;

  absl::Status Put(const LeaderEndpoint& endpoint) const;
  void Clear() const;

  // Returns the current endpoint, which may be left over from an earlier run.
  absl::StatusOr<LeaderEndpoint> Get() const;

 private:
  EndpointStore(Cluster place, std::filesystem::path file)
      : place_(std::move(place)), file_(std::move(file)) {}

  absl::StatusOr<std::string> Read() const;

  Cluster place_;
  std::filesystem::path file_;
};

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_ENDPOINT_STORE_H_
