// Where the first node of a cluster leaves word for the others: in a file under
// --lockstep_cluster_dir, or else in the master's TCPStore.

#ifndef LOCKSTEP_HARNESS_INVITATION_H_
#define LOCKSTEP_HARNESS_INVITATION_H_

#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/process/fd.h"

namespace lockstep::internal {

struct Invitation {
  int port = 0;
  std::string token;
};

class Mailbox {
 public:
  // An empty `dir` stands for the store. Fails if neither can be used.
  static absl::StatusOr<Mailbox> Open(const Cluster& place,
                                      const std::filesystem::path& dir);

  // Fails if another job's first node has this mailbox. The result keeps it
  // ours.
  absl::StatusOr<Fd> Claim() const;

  absl::Status Put(const Invitation& invitation) const;
  void Clear() const;

  // What is there now, which may be an earlier run's.
  absl::StatusOr<Invitation> Get() const;

 private:
  Mailbox(Cluster place, std::filesystem::path file)
      : place_(std::move(place)), file_(std::move(file)) {}

  absl::StatusOr<std::string> Read() const;

  Cluster place_;
  std::filesystem::path file_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_INVITATION_H_
