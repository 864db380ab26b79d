// The large headers of other libraries that "lockstep/torch.h" includes. Tests
// use the precompiled form only while it adds nothing to what they include
// anyway.

#include <filesystem>

#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
