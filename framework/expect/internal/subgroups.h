// Connects the groups of NewGroup() and of a Mesh. group.cc implements it.

#ifndef LOCKSTEP_EXPECT_INTERNAL_SUBGROUPS_H_
#define LOCKSTEP_EXPECT_INTERNAL_SUBGROUPS_H_

#include <string>
#include <vector>

#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep::internal::inline expect {

struct SubgroupRequest {
  std::vector<int> ranks;  // In ascending order.
  std::string name;        // If it is empty, one is generated.
};

// Blocks until all ranks have come with the same `call`. Then returns a group
// for each request, or null if this rank is no member. The requests that ranks
// make at one index must be equal or disjoint.
std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> ConnectSubgroups(
    const std::string& call, const std::vector<SubgroupRequest>& requests);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_SUBGROUPS_H_
