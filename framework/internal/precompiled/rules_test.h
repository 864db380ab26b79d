// Stands for a user's own header, which comes before Lockstep's.

#ifndef LOCKSTEP_INTERNAL_PRECOMPILED_RULES_TEST_H_
#define LOCKSTEP_INTERNAL_PRECOMPILED_RULES_TEST_H_

#ifdef OWN_MACRO
#define GTEST_DONT_DEFINE_FAIL 1
#endif

#ifdef WITH_TORCH
#include "lockstep/torch.h"
#else
#include "lockstep/lockstep.h"
#endif

#endif  // LOCKSTEP_INTERNAL_PRECOMPILED_RULES_TEST_H_
