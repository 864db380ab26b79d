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
  std::string token;  // By which it shows that it has found the invitation.
  int node = 0;
  int nodes = 1;
  std::string host;
  std::string address;  // Of its end of the link to the first node.

  std::string program;  // Checksum and LibTorch's version, in words.
  uint32_t tests_checksum = 0;
  std::string tests;  // Their number and filter, in words.
  bool needs_gpus = false;

  std::vector<std::string> gpu_ids;
  bool gpu_bf16 = false;
  std::string gpu_note;
};

// "node 1 (host)"
std::string NodeName(const NodeFacts& facts);

// Empty if the nodes can run tests together. Otherwise says what to change.
std::string FindIncompatibility(const std::vector<NodeFacts>& nodes);

// `first` with the GPUs of the node that has the fewest.
Machine WeakestMachine(Machine first, const std::vector<NodeFacts>& nodes);

// The ranks of a node follow each other, and earlier nodes get the odd ones.
struct Share {
  int first_rank = 0;
  int ranks = 0;
};
Share ShareOf(int node, int nodes, int world_size);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_FACTS_H_
