// Expands Slurm's compressed lists of host names.

#ifndef LOCKSTEP_CLUSTER_INTERNAL_HOST_LIST_H_
#define LOCKSTEP_CLUSTER_INTERNAL_HOST_LIST_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep::internal::inline cluster {

inline constexpr size_t kMaxHosts = 65536;

// "gpu[01-02,07],login" gives gpu01, gpu02, gpu07 and login. A name may have
// several brackets, of which the last varies fastest.
absl::StatusOr<std::vector<std::string>> ExpandHostList(std::string_view list);

}  // namespace lockstep::internal::inline cluster

#endif  // LOCKSTEP_CLUSTER_INTERNAL_HOST_LIST_H_
