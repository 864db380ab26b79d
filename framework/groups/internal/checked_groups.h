// What the rest of Lockstep can ask of checked backends. checked.cc implements
// it.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_GROUPS_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_GROUPS_H_

#include <atomic>
#include <string>
#include <vector>

#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

// Like Checked(), for a name that Lockstep has made up. Reports use it only
// until the program names the group, as with ProcessGroup::setGroupName().
c10::intrusive_ptr<c10d::Backend> CheckedUntilNamed(
    c10::intrusive_ptr<c10d::Backend> backend, const std::string& name,
    std::vector<int> global_ranks);

// Returns the members' world ranks, or none if `backend` is not checked.
std::vector<int> CheckedMembersOf(const c10d::Backend& backend);

// Returns false if `backend` is not checked.
bool HasCallsInFlight(const c10d::Backend& backend);

// Whether this rank was given null in place of a new group, as it is no member.
inline std::atomic<bool> left_out_of_a_group = false;

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_GROUPS_H_
