// What one of the macros in macros.h says about a test or a suite.

#ifndef LOCKSTEP_HARNESS_INTERNAL_PLAN_DECLARATION_H_
#define LOCKSTEP_HARNESS_INTERNAL_PLAN_DECLARATION_H_

#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "lockstep/harness/world.h"
#include "lockstep/runif/requirement.h"

namespace lockstep::internal::inline plan {

// The functions are not called before Init(), so the expressions in them may
// use any global variable.
struct Declaration {
  std::string_view fixture;
  std::string_view test;  // Empty for all tests of the fixture.
  const char* file = nullptr;
  int line = 0;

  // Exactly one of these two is set.
  World (*world)() = nullptr;
  std::vector<Requirement> (*requirements)() = nullptr;

  // Set for value-parameterized tests: makes GetParam() return a test's value.
  void (*select_parameter)(const testing::TestInfo&) = nullptr;
};

// Registers a declaration. It returns true so that it can initialise a global.
bool Declare(const Declaration& declaration);

}  // namespace lockstep::internal::inline plan

#endif  // LOCKSTEP_HARNESS_INTERNAL_PLAN_DECLARATION_H_
