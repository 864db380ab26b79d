// Refers to a function by file and offset, so that another process of the same
// program finds it, wherever that has loaded its code.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_CODE_REF_H_
#define LOCKSTEP_LAUNCH_INTERNAL_CODE_REF_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep::internal::inline launch {

using AnyFunction = void (*)();

struct CodeRef {
  std::string file;   // Empty for the program itself.
  std::string build;  // Tells one build of that file from another.
  uint64_t offset = 0;
};

absl::StatusOr<CodeRef> RefTo(AnyFunction function);

// Returns the function's address in this process, and loads its file if
// necessary. Fails if the file is from another build.
absl::StatusOr<AnyFunction> Resolve(const CodeRef& ref);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_CODE_REF_H_
