// What the nodes of a cluster must agree on, and which ranks each gets, as pure
// functions.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_FACTS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_FACTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline multinode {

// A node is one run of the program, so a machine may have several.
struct NodeFacts {
  // The token of the LeaderEndpoint, which shows that the node belongs to the
  // job.
  std::string token;
  int node = 0;
  int nodes = 1;
  std::string host;
  std::string address;  // The address of its end of the link to node 0.

  // The binary's checksum and LibTorch's version, as text.
  std::string program;
  uint32_t tests_checksum = 0;
  std::string tests;  // The number of tests and the filter, as text.
  bool needs_gpus = false;

  std::vector<std::string> gpu_ids;
  bool gpu_bf16 = false;
  std::string gpu_note;
};

// Returns a name such as "node 1 (host)".
std::string NodeName(const NodeFacts& facts);

// Returns an empty string if the nodes can run tests together, and otherwise a
// message that says what to change.
std::string FindIncompatibility(const std::vector<NodeFacts>& nodes);

// Returns `first`, but with the GPUs of the node that has the fewest.
Machine WeakestMachine(Machine first, const std::vector<NodeFacts>& nodes);

// The ranks of one node. They are consecutive, and if the world does not divide
// evenly, the first nodes get one more.
struct Share {
  int first_rank = 0;
  int ranks = 0;
};
Share ShareOf(int node, int nodes, int world_size);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_FACTS_H_
