// How the nodes of a cluster find each other.
//
// The first listens on a port of its own, and leaves an invitation with that
// port and a random token in the master's TCPStore or in a shared file. The
// others connect, show the token and say what they run.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_RENDEZVOUS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_RENDEZVOUS_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/supervisor/multinode/node_facts.h"
#include "lockstep/harness/internal/supervisor/multinode/node_link.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline multinode {

// The cluster, as its first node knows it.
struct Nodes {
  // Not OK once a node is lost.
  absl::Status Health() const;

  // The same, after each has been asked.
  absl::Status PingAll();

  // Tells the others to exit with `status`, and waits for that.
  void Dismiss(int status);

  Cluster place;
  std::vector<NodeFacts> facts;
  std::map<int, NodeLink> links;         // By node, from 1.
  std::optional<PrivateDir> shared_dir;  // Below --lockstep_cluster_dir.
  Fd claim;                              // On the name of the invitation.
  int rank_sets = 0;                     // Made so far.
};

// The launcher's variables. Fails if there are none.
absl::StatusOr<Cluster> FindPlace();

// `needs_gpus` is about the tests that are to run.
NodeFacts OwnFacts(const Cluster& place, const Flags& flags,
                   const Machine& machine, bool needs_gpus);

// Both block until all nodes have come, or --lockstep_cluster_wait is over. If
// the nodes do not fit together, all get the same error.
absl::StatusOr<Nodes> GatherNodes(const Cluster& place, const Flags& flags,
                                  NodeFacts own);
absl::StatusOr<NodeLink> JoinFirstNode(const Cluster& place, const Flags& flags,
                                       NodeFacts own);

// For a node that was dismissed and has cleaned up. All then exit at one time,
// as a launcher may kill the rest when one has failed.
void AwaitFirstNodesExit(NodeLink& link);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_RENDEZVOUS_H_
