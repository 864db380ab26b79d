#include "lockstep/harness/internal/gtest/gtest_internals.h"

#include <chrono>
#include <cstdlib>
#include <exception>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_check.h"
#include "absl/strings/match.h"

namespace lockstep::internal::inline gtest {
namespace {

using testing::Test;
using testing::TestEventListeners;
using testing::TestInfo;
using testing::TestSuite;
using testing::UnitTest;
using testing::internal::TestFactoryBase;
using Reporter = testing::TestPartResultReporterInterface;

constexpr char kUnknownVersion[] =
    "Lockstep does not know this version of GoogleTest. Use 1.12 to 1.18.";

// An explicit instantiation may name a private member. This template makes that
// member available as the result of Member(Tag()).
template <typename Tag, auto kMember>
struct Expose {
  friend constexpr auto Member(Tag /*tag*/) { return kMember; }
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_EXPOSE_(Tag, member) \
  struct Tag;                         \
  constexpr auto Member(Tag*);        \
  template struct Expose<Tag*, &member>

LOCKSTEP_EXPOSE_(Factory, TestInfo::factory_);
LOCKSTEP_EXPOSE_(FixtureId, TestInfo::fixture_class_id_);
LOCKSTEP_EXPOSE_(TestShouldRun, TestInfo::should_run_);
LOCKSTEP_EXPOSE_(Disabled, TestInfo::is_disabled_);
LOCKSTEP_EXPOSE_(MatchesFilter, TestInfo::matches_filter_);
LOCKSTEP_EXPOSE_(InAnotherShard, TestInfo::is_in_another_shard_);
LOCKSTEP_EXPOSE_(RunTest, TestInfo::Run);
LOCKSTEP_EXPOSE_(ElapsedTime, testing::TestResult::elapsed_time_);
LOCKSTEP_EXPOSE_(Parts, testing::TestResult::test_part_results_);
LOCKSTEP_EXPOSE_(Tests, TestSuite::test_info_list_);
LOCKSTEP_EXPOSE_(TestOrder, TestSuite::test_indices_);
LOCKSTEP_EXPOSE_(SuiteSetUp, TestSuite::set_up_tc_);
LOCKSTEP_EXPOSE_(SuiteTearDown, TestSuite::tear_down_tc_);
LOCKSTEP_EXPOSE_(SuiteShouldRun, TestSuite::should_run_);
LOCKSTEP_EXPOSE_(RunSuite, TestSuite::Run);
LOCKSTEP_EXPOSE_(SetUp, Test::SetUp);
LOCKSTEP_EXPOSE_(TestBody, Test::TestBody);
LOCKSTEP_EXPOSE_(TearDown, Test::TearDown);
LOCKSTEP_EXPOSE_(Repeater, TestEventListeners::repeater_);
LOCKSTEP_EXPOSE_(Impl, UnitTest::impl_);
// NOLINTEND(bugprone-macro-parentheses)

template <typename Tag>
constexpr auto kMember = Member(static_cast<Tag*>(nullptr));

// Has the layout of the beginning of testing::internal::UnitTestImpl.
struct UnitTestImplMirror {
  void* vtable;
  UnitTest* parent;
  testing::internal::FilePath original_working_dir;
  void* default_global_reporter[2];
  void* default_thread_reporter[2];
  void* global_reporter;
  testing::internal::Mutex global_reporter_mutex;
  testing::internal::ThreadLocal<Reporter*> thread_reporter;
  std::vector<testing::Environment*> environments;
  std::vector<TestSuite*> suites;
};

// Has the layout of testing::internal::TestEventRepeater.
struct RepeaterMirror {
  void* vtable;
  bool forwarding_enabled;
  std::vector<testing::TestEventListener*> listeners;
};

class MakerFactory : public TestFactoryBase {
 public:
  explicit MakerFactory(FixtureMaker maker) : maker_(std::move(maker)) {}
  Test* CreateTest() override { return maker_(); }

 private:
  const FixtureMaker maker_;
};

class IdleFixture : public Test {
  void TestBody() override {}
};

// Leaves TestInfo::Run() by an exception before the test starts, and before
// any later listener hears of it. See SetCurrentTest(). It stays in the list of
// listeners, because other threads may be reading that list to report failures.
class TestStartInterrupter : public testing::EmptyTestEventListener {
 public:
  struct Interruption : std::exception {};

  void OnTestStart(const TestInfo& /*test*/) override { throw Interruption(); }
};

// Keeps reachable an object that GoogleTest no longer owns but that is still
// referred to.
void KeepAlive(const void* object) {
  static absl::NoDestructor<std::vector<const void*>> objects;
  objects->push_back(object);
}

UnitTestImplMirror& ImplMirror() {
  UnitTest& unit = *UnitTest::GetInstance();
  auto& mirror = *reinterpret_cast<UnitTestImplMirror*>(unit.*kMember<Impl>);
  ABSL_CHECK(mirror.parent == &unit &&
             std::ssize(mirror.suites) == unit.total_test_suite_count())
      << kUnknownVersion;
  return mirror;
}

}  // namespace

std::vector<TestSuite*> AllSuites() {
  const UnitTest& unit = *UnitTest::GetInstance();
  std::vector<TestSuite*> suites(unit.total_test_suite_count());
  for (int i = 0; i < unit.total_test_suite_count(); ++i) {
    suites[i] = const_cast<TestSuite*>(unit.GetTestSuite(i));
  }
  return suites;
}

std::vector<TestInfo*> TestsOf(const TestSuite& suite) {
  return suite.*kMember<Tests>;
}

void SetTests(TestSuite& suite, const std::vector<TestInfo*>& tests) {
  for (const TestInfo* test : TestsOf(suite)) KeepAlive(test);
  suite.*kMember<Tests> = tests;
  std::vector<int>& order = suite.*kMember<TestOrder>;
  order.clear();
  while (order.size() < tests.size()) {
    order.push_back(static_cast<int>(order.size()));
  }
}

TestInfo* AddCopy(TestSuite& suite, const TestInfo& test,
                  const std::string& name) {
  const SuiteHooks hooks = HooksOf(suite);
  return testing::internal::MakeAndRegisterTestInfo(
      suite.name(), name.c_str(), test.type_param(), test.value_param(),
      testing::internal::CodeLocation(test.file(), test.line()),
      test.*kMember<FixtureId>, hooks.set_up, hooks.tear_down,
      new MakerFactory(MakerOf(test)));
}

FixtureMaker MakerOf(const TestInfo& test) {
  return [factory = test.*kMember<Factory>] { return factory->CreateTest(); };
}

void SetMaker(TestInfo& test, FixtureMaker maker) {
  auto& factory = const_cast<TestFactoryBase*&>(test.*kMember<Factory>);
  KeepAlive(std::exchange(factory, new MakerFactory(std::move(maker))));
}

Test* NewIdleFixture() { return new IdleFixture; }

void SetAction(TestInfo& test, std::function<void()> action) {
  SetMaker(test, [action = std::move(action)] {
    action();
    return NewIdleFixture();
  });
}

SuiteHooks HooksOf(const TestSuite& suite) {
  return {.set_up = suite.*kMember<SuiteSetUp>,
          .tear_down = suite.*kMember<SuiteTearDown>};
}

void SetHooks(TestSuite& suite, SuiteHooks hooks) {
  suite.*kMember<SuiteSetUp> = hooks.set_up;
  suite.*kMember<SuiteTearDown> = hooks.tear_down;
}

std::vector<testing::Environment*>& Environments() {
  return ImplMirror().environments;
}

void UseDefaultReporters() {
  UnitTestImplMirror& mirror = ImplMirror();
  mirror.global_reporter = static_cast<void*>(mirror.default_global_reporter);
  mirror.thread_reporter.set(
      reinterpret_cast<Reporter*>(mirror.default_thread_reporter));
}

void CallSetUp(Test& fixture) { (fixture.*kMember<SetUp>)(); }
void CallTestBody(Test& fixture) { (fixture.*kMember<TestBody>)(); }
void CallTearDown(Test& fixture) { (fixture.*kMember<TearDown>)(); }

void RunAsTest(TestSuite& suite, TestInfo& test,
               const std::function<void()>& action) {
  std::vector<testing::TestEventListener*> listeners = UsersListeners();
  listeners.insert(listeners.begin(), new TestStartInterrupter);
  DropListeners();
  SetAction(test, [&] {
    Listeners() = listeners;
    action();
    std::abort();
  });
  test.*kMember<TestShouldRun> = true;
  suite.*kMember<SuiteShouldRun> = true;
  SetTests(suite, {&test});
  SetHooks(suite, {});
  (suite.*kMember<RunSuite>)();
  std::abort();
}

void SetCurrentTest(TestInfo& test) {
  // Before GoogleTest 1.15 no header has a setter for the current test. But in
  // every version, TestInfo::Run() sets it and then tells the listeners, where
  // the TestStartInterrupter ends the call.
  test.*kMember<TestShouldRun> = true;
  bool interrupted = false;
  try {
    (test.*kMember<RunTest>)();
  } catch (const TestStartInterrupter::Interruption&) {
    interrupted = true;
  }
  ABSL_CHECK(interrupted &&
             UnitTest::GetInstance()->current_test_info() == &test)
      << kUnknownVersion;
}

void Deselect(TestSuite& suite, TestInfo& test) {
  test.*kMember<TestShouldRun> = false;
  suite.*kMember<SuiteShouldRun> = suite.test_to_run_count() > 0;
}

std::vector<TestInfo*> TestsOfAllShards(const TestSuite& suite) {
  std::vector<TestInfo*> tests = TestsOf(suite);
  std::erase_if(tests, [](const TestInfo* test) {
    return !(test->*kMember<MatchesFilter>) ||
           (test->*kMember<Disabled> &&
            !GTEST_FLAG_GET(also_run_disabled_tests));
  });
  return tests;
}

void SetInThisShard(TestSuite& suite, TestInfo& test, bool here) {
  test.*kMember<InAnotherShard> = !here;
  if (!here) return Deselect(suite, test);
  test.*kMember<TestShouldRun> = true;
  suite.*kMember<SuiteShouldRun> = true;
}

void DropSkips(const TestInfo& test) {
  std::erase_if(
      const_cast<testing::TestResult&>(*test.result()).*kMember<Parts>,
      [](const testing::TestPartResult& part) { return part.skipped(); });
}

void CancelTestsAfter(const TestInfo* last) {
  bool after = last == nullptr;
  for (TestSuite* suite : AllSuites()) {
    if (after) suite->*kMember<SuiteShouldRun> = false;
    for (int i = 0; i < suite->total_test_count(); ++i) {
      auto* test = const_cast<TestInfo*>(suite->GetTestInfo(i));
      if (after) test->*kMember<TestShouldRun> = false;
      after = after || test == last;
    }
  }
}

void StopClockOf(const TestInfo& test) {
  auto& result = const_cast<testing::TestResult&>(*test.result());
  result.*kMember<ElapsedTime> =
      std::chrono::system_clock::now().time_since_epoch() /
          std::chrono::milliseconds(1) -
      result.start_timestamp();
}

std::vector<testing::TestEventListener*>& Listeners() {
  auto* repeater = UnitTest::GetInstance()->listeners().*kMember<Repeater>;
  return reinterpret_cast<RepeaterMirror*>(repeater)->listeners;
}

void DropListeners() {
  for (const auto* listener : std::exchange(Listeners(), {})) {
    KeepAlive(listener);
  }
}

std::vector<testing::TestEventListener*> UsersListeners() {
  std::vector<testing::TestEventListener*> listeners = Listeners();
  std::erase_if(listeners, [](const testing::TestEventListener* listener) {
    const std::string_view mangled = typeid(*listener).name();
    return mangled.starts_with("N7testing8internal") ||
           mangled.starts_with("N8lockstep8internal");
  });
  return listeners;
}

void AddResult(testing::TestPartResult::Type type, const char* file, int line,
               const std::string& message) {
  testing::internal::AssertHelper(type, file, line, message.c_str()) =
      testing::Message();
}

bool InDeathTest() { return testing::internal::InDeathTestChild(); }

testing::internal::TypeId FixtureIdOf(const TestInfo& test) {
  return test.*kMember<FixtureId>;
}

bool IsValueParameterized(const TestInfo& test) {
  const TestFactoryBase& factory = FactoryOf(test);
  return absl::StrContains(typeid(factory).name(), "ParameterizedTestFactory");
}

const TestFactoryBase& FactoryOf(const TestInfo& test) {
  return *(test.*kMember<Factory>);
}

}  // namespace lockstep::internal::inline gtest
