// Runs environments and suite set-up in the supervisor for plain tests only.
//
// Distributed tests run them in their ranks. If GoogleTest ran them here too, a
// set-up that skips for want of RANK would skip all distributed tests with it.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PLAIN_SET_UP_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PLAIN_SET_UP_H_

#include <map>
#include <set>
#include <vector>

#include "gtest/gtest.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"

namespace lockstep::internal::inline supervisor {

// While this object lives, a set-up runs only if a selected plain test needs
// it, and its skips and failures reach no other test. Only one may exist at a
// time.
class PlainSetUp : private testing::Environment {
 public:
  // `not_plain` are the tests whose fixtures are not built in this process.
  explicit PlainSetUp(const std::set<const testing::TestInfo*>& not_plain);
  PlainSetUp(const PlainSetUp&) = delete;
  PlainSetUp& operator=(const PlainSetUp&) = delete;
  ~PlainSetUp() override;

 private:
  using Results = std::vector<testing::TestPartResult>;

  void SetUp() override;
  void TearDown() override;
  static void SetUpSuite();
  static void TearDownSuite();
  void Guard(testing::TestInfo& test);

  std::vector<testing::Environment*> environments_;
  std::map<const testing::TestSuite*, SuiteHooks> hooks_;
  std::map<testing::TestInfo*, FixtureMaker> makers_;
  // The skips and failures that keep all plain tests, or those of the current
  // suite, from running.
  Results environment_blockers_;
  Results suite_blockers_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PLAIN_SET_UP_H_
