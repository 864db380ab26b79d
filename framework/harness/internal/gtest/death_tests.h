// Death tests inside a rank.
//
// The threadsafe style executes the program again. That process is not a rank,
// so it would die at its first call of Rank(), and every death test would pass.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_

namespace lockstep::internal::inline gtest {

// Selects the fast style, even if the threadsafe style was chosen.
void PreferFastDeathTests();

// A rank calls this so that RefuseDeathTestOfARank() can recognise its
// children.
void MarkChildrenOfThisRank();

// If this process was executed for a rank's death test, fails that test with
// the reason and exits. Call it once GoogleTest has read its flags.
void RefuseDeathTestOfARank();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_
