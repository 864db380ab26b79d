// Where the first node of a cluster leaves word for the others: in a file under
// --lockstep_cluster_dir, or else in the master's TCPStore.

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
  // An empty `dir` stands for the store. Fails if neither can be used.
  static absl::StatusOr<EndpointStore> Open(const Cluster& place,
                                            const std::filesystem::path& dir);

  // Fails if another job's first node has this mailbox. The result keeps it
  // ours.
  absl::StatusOr<Fd> Claim() const;

  absl::Status Put(const LeaderEndpoint& endpoint) const;
  void Clear() const;

  // What is there now, which may be an earlier run's.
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
