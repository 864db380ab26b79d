// Death tests inside a rank.
//
// The threadsafe style executes the program again. That process is no rank, so
// it would die of its first Rank(), and any death test would pass.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_

namespace lockstep::internal::inline gtest {

// Undoes a choice of the threadsafe style.
void PreferFastDeathTests();

// For the rank to call, so that the next function can recognise its children.
void MarkChildrenOfThisRank();

// If this process was executed for a rank's death test, fails that test with
// the reason and exits. Call it once GoogleTest has read its flags.
void RefuseDeathTestOfARank();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_DEATH_TESTS_H_
