// LibTorch's errors, without their stacks.

#ifndef LOCKSTEP_GROUPS_INTERNAL_ERROR_TEXT_H_
#define LOCKSTEP_GROUPS_INTERNAL_ERROR_TEXT_H_

#include <exception>
#include <string>

namespace lockstep::internal::inline groups {

// Returns what(), without any stack trace that LibTorch has added.
std::string MessageWithoutStack(const std::exception& exception);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_ERROR_TEXT_H_
