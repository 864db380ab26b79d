// The headers of other libraries that "lockstep/lockstep.h" includes. Tests use
// the precompiled form only while it adds nothing to what they include anyway.

#include <filesystem>

#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
