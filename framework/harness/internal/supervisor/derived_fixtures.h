// Refuses a plain test whose fixture is that of a DIST_SUITE under another
// name, or is derived from it. Such a test was written for ranks, and in one
// process it could pass without testing anything.
//
// GoogleTest does not tell a test's bases before it has made the fixture, and
// by then it is too late to give the test its cases.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DERIVED_FIXTURES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DERIVED_FIXTURES_H_

#include "lockstep/harness/internal/plan/plan.h"

namespace lockstep::internal::inline supervisor {

// Makes each such test fail after its fixture's constructor, before SetUp().
void RefuseDerivedFixtures(const Plan& plan);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DERIVED_FIXTURES_H_
