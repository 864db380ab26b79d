// All that Lockstep needs of GoogleTest beyond its public interface.
//
// Private members are accessed by name, so a release that changes one fails to
// compile. Three classes that no header defines are mirrored by structs with
// the same layout, and gtest_internals_test fails if a layout changes.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_GTEST_INTERNALS_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_GTEST_INTERNALS_H_

#include <functional>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::internal::inline gtest {

// Builds a test's fixture, as GoogleTest does before it runs the test.
using FixtureMaker = std::function<testing::Test*()>;

struct SuiteHooks {
  void (*set_up)() = nullptr;
  void (*tear_down)() = nullptr;
};

std::vector<testing::TestSuite*> AllSuites();
std::vector<testing::TestInfo*> TestsOf(const testing::TestSuite& suite);
void SetTests(testing::TestSuite& suite,
              const std::vector<testing::TestInfo*>& tests);

// Appends to `suite` a test that differs from `test` only in its name.
testing::TestInfo* AddCopy(testing::TestSuite& suite,
                           const testing::TestInfo& test,
                           const std::string& name);

// Returns the test's maker, which stays valid after SetMaker().
FixtureMaker MakerOf(const testing::TestInfo& test);
void SetMaker(testing::TestInfo& test, FixtureMaker maker);

// Returns a fixture that does nothing, for a maker that does the test's work
// itself.
testing::Test* NewIdleFixture();

// Runs `action` in place of the test's fixture and body.
void SetAction(testing::TestInfo& test, std::function<void()> action);

SuiteHooks HooksOf(const testing::TestSuite& suite);
void SetHooks(testing::TestSuite& suite, SuiteHooks hooks);

// The list that testing::AddGlobalTestEnvironment() appends to.
std::vector<testing::Environment*>& Environments();

// Ends the effect of EXPECT_NONFATAL_FAILURE and similar macros on the calling
// thread.
void UseDefaultReporters();

void CallSetUp(testing::Test& fixture);
void CallTestBody(testing::Test& fixture);
void CallTearDown(testing::Test& fixture);

// Runs `action` with `test` as the current test, regardless of the filter.
// `action` must exit the process. The user's listeners are notified of its
// assertions, but of no other event. All other listeners are removed.
[[noreturn]] void RunAsTest(testing::TestSuite& suite, testing::TestInfo& test,
                            const std::function<void()>& action);

// Makes `test` the current test, to which assertions report, without running it
// or telling any listener. Call it only from the `action` of RunAsTest().
void SetCurrentTest(testing::TestInfo& test);

// Leaves `test` out of the run. Reports show it as not run.
void Deselect(testing::TestSuite& suite, testing::TestInfo& test);

// Returns the tests of `suite` that pass the filter, in this shard or another.
std::vector<testing::TestInfo*> TestsOfAllShards(
    const testing::TestSuite& suite);

// Moves one of those tests into this shard, or out of it.
void SetInThisShard(testing::TestSuite& suite, testing::TestInfo& test,
                    bool here);

// Removes the skips that `test` has recorded.
void DropSkips(const testing::TestInfo& test);

// Marks all tests after `last` in this iteration as not run. If `last` is null,
// marks all tests.
void CancelTestsAfter(const testing::TestInfo* last);

// Sets the elapsed time of a test that is being cut short.
void StopClockOf(const testing::TestInfo& test);

// The list that TestEventListeners::Append() appends to.
std::vector<testing::TestEventListener*>& Listeners();

// Empties that list without destroying the listeners.
void DropListeners();

// Returns the listeners that are neither GoogleTest's nor Lockstep's.
std::vector<testing::TestEventListener*> UsersListeners();

// Like ADD_FAILURE_AT(), but for any type of result, and without adding text to
// `message`.
void AddResult(testing::TestPartResult::Type type, const char* file, int line,
               const std::string& message);

// Whether this process was forked by EXPECT_DEATH or a similar macro.
bool InDeathTest();

// Returns the same id for tests whose fixtures are the same class, even through
// aliases.
testing::internal::TypeId FixtureIdOf(const testing::TestInfo& test);

// Whether TEST_P defined `test`.
bool IsValueParameterized(const testing::TestInfo& test);

const testing::internal::TestFactoryBase& FactoryOf(
    const testing::TestInfo& test);

template <typename Parameter>
struct ParameterOfType;

}  // namespace lockstep::internal::inline gtest

// This specialization has the same layout as every factory for this type of
// parameter. Because it is a ParameterizedTestFactory, it may call the private
// SetParam().
template <typename Parameter>
class testing::internal::ParameterizedTestFactory<
    lockstep::internal::ParameterOfType<Parameter>>
    : public testing::internal::TestFactoryBase {
 public:
  [[gnu::no_sanitize("vptr")]] void Select() const {
    WithParamInterface<Parameter>::SetParam(&parameter_);
  }

 private:
  Parameter parameter_;
};

namespace lockstep::internal::inline gtest {

// Makes GetParam() return the value of `test`, without building its fixture.
// The vptr check is off, because the factory's real type is not `Mirror`.
template <typename Parameter>
[[gnu::no_sanitize("vptr")]] void SelectParameter(
    const testing::TestInfo& test) {
  using Mirror =
      testing::internal::ParameterizedTestFactory<ParameterOfType<Parameter>>;
  reinterpret_cast<const Mirror&>(FactoryOf(test)).Select();
}

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_GTEST_INTERNALS_H_
