// A version check for code that differs between the supported releases of
// LibTorch.

#ifndef LOCKSTEP_GROUPS_INTERNAL_TORCH_VERSION_H_
#define LOCKSTEP_GROUPS_INTERNAL_TORCH_VERSION_H_

#include "torch/version.h"

#define LOCKSTEP_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))

#endif  // LOCKSTEP_GROUPS_INTERNAL_TORCH_VERSION_H_
