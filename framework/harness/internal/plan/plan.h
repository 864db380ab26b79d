// Matches the declarations from Lockstep's macros with GoogleTest's tests.

#ifndef LOCKSTEP_HARNESS_INTERNAL_PLAN_PLAN_H_
#define LOCKSTEP_HARNESS_INTERNAL_PLAN_PLAN_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/plan/cases.h"
#include "lockstep/harness/internal/plan/declaration.h"
#include "lockstep/harness/world.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline plan {

// The result of checking one requirement.
struct Judgement {
  Demand demand;
  std::optional<std::string> lack;  // Such as "needs 2 GPUs, found 0".
};

// The evaluated world or requirements of a declaration. The requirements are
// checked only once, for all cases that share them.
struct Declared {
  absl::Status status;
  // A declaration without a world sets only `options.requirements`.
  WorldOptions options;
  std::optional<std::vector<Judgement>> judgements;
};

// A GoogleTest test that is distributed, conditional, or both.
struct Case {
  testing::TestSuite* suite = nullptr;
  testing::TestInfo* test = nullptr;
  FixtureMaker make_fixture;
  SuiteHooks hooks;

  absl::Status status;  // If this is an error, the fields below may be unset.
  std::shared_ptr<Declared> world;  // Null for a plain test.
  CaseShape shape;
  std::vector<std::shared_ptr<Declared>> conditions;
};

// Returns the suite's name as written in the test's macro, without the prefix
// of an instantiation or the index of a type.
std::string_view FixtureOf(const testing::TestInfo& test);

// Returns "Suite.Name".
std::string FullName(const testing::TestInfo& test);

// Returns what each requirement of the case is about, without calling any
// predicate.
std::vector<Demand> DemandsOf(const Case& test_case, int nodes = 1);

// Checks each requirement of the case, for `nodes` machines like `machine`.
// Returns an error if the case is invalid or a predicate threw.
absl::StatusOr<std::vector<Judgement>> JudgeRequirements(const Machine& machine,
                                                         const Case& test_case,
                                                         int nodes = 1);

// Whether JudgeRequirements() would fail even before calling a predicate.
bool IsInvalid(const Case& test_case);

// The list of all cases in the program. The macros Add() their declarations
// during static initialisation. TakeNewTests() later finds the tests that each
// declaration applies to, and evaluates the worlds. A test whose world has
// several sizes or backends is replaced in GoogleTest by one copy for each. The
// supervisor and its ranks have the same plan, so a rank finds its case by
// name.
class Plan {
 public:
  void Add(const Declaration& declaration);

  // Has each world with a group use `backend` in place of those that it names.
  // Call it before TakeNewTests().
  void ReplaceBackends(std::optional<Backend> backend) { backend_ = backend; }

  // Makes cases of the tests registered since the last call. A test with
  // several cases is replaced by them if `may_rename`, and is an error
  // otherwise.
  void TakeNewTests(bool may_rename);

  // Fails if a declaration for a suite matches no test. Otherwise a mistyped
  // suite name would let the tests pass without ranks.
  absl::Status CheckAllUsed() const;

  // Whether a DIST_SUITE names `fixture`.
  bool HasSuiteWorld(std::string_view fixture) const;

  const std::map<std::string, Case>& cases() const { return cases_; }
  // The names of the tests that were replaced by their cases.
  const std::vector<std::string>& split_tests() const { return split_tests_; }
  const Case* Find(const std::string& name) const;
  // For a test without declarations, returns a default Case, which has no
  // world and no conditions.
  const Case& CaseOf(const testing::TestInfo& test) const;

 private:
  struct Entry {
    Declaration declaration;
    // Cached, unless it depends on a parameter.
    std::shared_ptr<Declared> value;
    bool used = false;
  };

  // Returns the tests that take the place of `test`.
  std::vector<testing::TestInfo*> TakeTest(testing::TestSuite& suite,
                                           testing::TestInfo& test,
                                           bool may_rename);
  // Reorders `tests` so that cases which can share their ranks are adjacent.
  void GroupForReuse(std::vector<testing::TestInfo*>& tests) const;
  std::vector<Entry*> EntriesFor(const testing::TestInfo& test);
  std::shared_ptr<Declared> ValueOf(Entry& entry,
                                    const testing::TestInfo& test) const;

  // The key is the fixture and the test. The test is empty for a whole suite.
  std::multimap<std::pair<std::string_view, std::string_view>, Entry> entries_;
  std::set<const testing::TestInfo*> seen_;
  std::map<std::string, Case> cases_;
  std::map<const testing::TestInfo*, const Case*> by_test_;
  Case plain_;  // Stands for each test that `by_test_` lacks.
  std::vector<std::string> split_tests_;
  std::optional<Backend> backend_;
};

}  // namespace lockstep::internal::inline plan

#endif  // LOCKSTEP_HARNESS_INTERNAL_PLAN_PLAN_H_
