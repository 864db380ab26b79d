// How the nodes of a cluster find each other.
//
// Node 0 listens on a port of its own, and publishes that port and a random
// token in the EndpointStore. The other nodes connect, show the token and say
// what they run.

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

// The cluster, as node 0 knows it.
struct Nodes {
  // Returns an error once any node is lost.
  absl::Status Health() const;

  // Like Health(), but first waits for a reply from each node.
  absl::Status PingAll();

  // Tells the others to exit with `status`, and waits for that.
  void TellToExit(int status);

  Cluster place;
  std::vector<NodeFacts> facts;
  std::map<int, NodeLink> links;         // By node, from 1.
  std::optional<PrivateDir> shared_dir;  // Below --lockstep_cluster_dir.
  Fd claim;           // The result of EndpointStore::Claim().
  int rank_sets = 0;  // How many sets of ranks have been made so far.
};

// Reads the environment variables of the launcher. Fails if there are none.
absl::StatusOr<Cluster> FindPlace();

// Describes this node. `needs_gpus` says whether any selected test needs a GPU.
NodeFacts OwnFacts(const Cluster& place, const Flags& flags,
                   const Machine& machine, bool needs_gpus);

// Node 0 calls the first function, and all other nodes the second. Both block
// until all nodes have connected, or for --lockstep_cluster_wait at most. If
// the nodes are incompatible, all get the same error.
absl::StatusOr<Nodes> GatherNodes(const Cluster& place, const Flags& flags,
                                  NodeFacts own);
absl::StatusOr<NodeLink> JoinFirstNode(const Cluster& place, const Flags& flags,
                                       NodeFacts own);

// A node calls this after it was told to exit and has cleaned up. All nodes
// then exit together, because a launcher may kill the rest when one has failed.
void AwaitFirstNodesExit(NodeLink& link);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_RENDEZVOUS_H_
