// GoogleTest for code that runs on several ranks. Includes no LibTorch header;
// "lockstep/torch.h" adds process groups and tensor matchers.
//
//   DIST_TEST(Mailbox, Delivers, lockstep::World(2)) {
//     const auto letter = lockstep::SharedDir() / "letter";
//     if (lockstep::Rank() == 0) std::ofstream(letter) << "hello";
//     lockstep::Sync();
//     EXPECT_TRUE(std::filesystem::exists(letter));
//   }

#ifndef LOCKSTEP_LOCKSTEP_H_
#define LOCKSTEP_LOCKSTEP_H_

#if __cplusplus < 202002L
#error "Lockstep needs C++20: add `build --cxxopt=-std=c++20` to your .bazelrc."
#endif

// IWYU pragma: begin_exports
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/check/scopes.h"
#include "lockstep/faults/fault.h"
#include "lockstep/faults/point.h"
#include "lockstep/harness/init.h"
#include "lockstep/harness/macros.h"
#include "lockstep/harness/rank.h"
#include "lockstep/harness/world.h"
#include "lockstep/runif/machine.h"
#include "lockstep/runif/requirement.h"
// IWYU pragma: end_exports

#endif  // LOCKSTEP_LOCKSTEP_H_
