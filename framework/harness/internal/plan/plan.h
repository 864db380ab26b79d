// Applies the declarations to GoogleTest's tests.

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

struct Judgement {
  Demand demand;
  std::optional<std::string> lack;  // "needs 2 GPUs, found 0"
};

// The value of a declaration. Cases that share it share its verdict too.
struct Declared {
  absl::Status status;
  WorldOptions options;  // Of a declaration without a world, the requirements.
  std::optional<std::vector<Judgement>> judgements;
};

// A test of GoogleTest's that is distributed, or conditional, or both.
struct Case {
  testing::TestSuite* suite = nullptr;
  testing::TestInfo* test = nullptr;
  FixtureMaker make_fixture;
  SuiteHooks hooks;

  absl::Status status;  // If this is an error, the rest may be unset.
  std::shared_ptr<Declared> world;  // Null for a plain test.
  CaseShape shape;
  std::vector<std::shared_ptr<Declared>> conditions;
};

// The name that the test's macro gives its suite, without a prefix or a type.
std::string_view FixtureOf(const testing::TestInfo& test);

// "Suite.Name"
std::string FullName(const testing::TestInfo& test);

// What all requirements of the case are about. Calls no predicate.
std::vector<Demand> DemandsOf(const Case& test_case, int nodes = 1);

// Judges each of them, for so many `nodes` like `machine`. An error if the case
// makes no sense, or a predicate threw.
absl::StatusOr<std::vector<Judgement>> JudgeRequirements(const Machine& machine,
                                                         const Case& test_case,
                                                         int nodes = 1);

// Whether JudgeRequirements() fails without even asking a predicate.
bool MakesNoSense(const Case& test_case);

class Plan {
 public:
  void Add(const Declaration& declaration);

  // Makes cases of the tests that are new since the last call. A test with
  // several is replaced by them if `may_rename`, and is an error otherwise.
  void TakeNewTests(bool may_rename);

  // Fails if a declaration for a suite has applied to no test. Its tests would
  // otherwise pass without ranks, under a name that was mistyped.
  absl::Status CheckAllUsed() const;

  // Whether a DIST_SUITE names `fixture`.
  bool HasSuiteWorld(std::string_view fixture) const;

  const std::map<std::string, Case>& cases() const { return cases_; }
  // The names of the tests that were replaced by their cases.
  const std::vector<std::string>& split_tests() const { return split_tests_; }
  const Case* Find(const std::string& name) const;
  const Case* Find(const testing::TestInfo& test) const;

 private:
  struct Entry {
    Declaration declaration;
    std::shared_ptr<Declared> value;  // Unless it depends on a parameter.
    bool used = false;
  };

  // Returns the tests that take the place of `test`.
  std::vector<testing::TestInfo*> TakeTest(testing::TestSuite& suite,
                                           testing::TestInfo& test,
                                           bool may_rename);
  // Puts next to each other the cases that can share their ranks.
  void GroupForReuse(std::vector<testing::TestInfo*>& tests) const;
  std::vector<Entry*> EntriesFor(const testing::TestInfo& test);
  static std::shared_ptr<Declared> ValueOf(Entry& entry,
                                           const testing::TestInfo& test);

  // By fixture, and by test or an empty name.
  std::multimap<std::pair<std::string_view, std::string_view>, Entry> entries_;
  std::set<const testing::TestInfo*> seen_;
  std::map<std::string, Case> cases_;
  std::map<const testing::TestInfo*, const Case*> by_test_;
  std::vector<std::string> split_tests_;
};

}  // namespace lockstep::internal::inline plan

#endif  // LOCKSTEP_HARNESS_INTERNAL_PLAN_PLAN_H_
