// Names a function so that another run of the program finds it.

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

// Loads the file if need be. Fails if that is another build.
absl::StatusOr<AnyFunction> Resolve(const CodeRef& ref);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_CODE_REF_H_
