// Recognizes a mistyped name of a flag or an environment variable.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_NEAR_MISS_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_NEAR_MISS_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::internal::inline harness {

// Returns the one of `names` that `typed` is closest to, if it was probably
// meant. Letter case and punctuation are ignored. Beyond that, a name may have
// one typo, and a long name two. A typo is a letter that is missing, added,
// wrong, or swapped with its neighbor.
std::optional<std::string> LikelyName(std::string_view typed,
                                      const std::vector<std::string>& names);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_NEAR_MISS_H_
