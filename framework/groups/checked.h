// Puts Lockstep's checker around a backend that your code has made. Group() and
// NewGroup() have it already.
//
//   auto backend = lockstep::Checked(
//       c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size,
//       options), "tensor parallel", {0, 2});
//
// This needs no GoogleTest, so it can stay in the code under test.

#ifndef LOCKSTEP_GROUPS_CHECKED_H_
#define LOCKSTEP_GROUPS_CHECKED_H_

#include <string>
#include <vector>

// IWYU pragma: begin_exports
#include "lockstep/check/scopes.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
// IWYU pragma: end_exports

namespace lockstep {

// Returns a backend that checks each call and passes it on. Outside a test's
// ranks, with the checker off, and if it is checked already, that is `backend`.
//
// `global_ranks` are the members' ranks in the world, in the backend's order;
// none stands for the whole world. All members must make the call, with the
// same name and ranks, or the test fails with an error. The call does not wait
// for them.
//
// In a test, throws std::invalid_argument if the ranks do not fit the backend.
c10::intrusive_ptr<c10d::Backend> Checked(
    c10::intrusive_ptr<c10d::Backend> backend, const std::string& name,
    std::vector<int> global_ranks = {});

// The real backend, for a downcast. Calls on it are not checked. Returns any
// other backend as it is.
c10::intrusive_ptr<c10d::Backend> Unwrap(
    const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace lockstep

#endif  // LOCKSTEP_GROUPS_CHECKED_H_
