#include "lockstep/harness/internal/plan/plan.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline plan {
namespace {

// Strips the namespace from a fixture's name, because a suite's name has none.
std::string_view Unqualified(std::string_view name) {
  return absl::StripAsciiWhitespace(name.substr(name.rfind(':') + 1));
}

std::string PlaceOf(const Declaration& declaration) {
  return absl::StrCat(declaration.file, ":", declaration.line);
}

bool Applies(const Declaration& declaration, const testing::TestInfo& test) {
  const bool parameterized = declaration.select_parameter != nullptr;
  if (declaration.test.empty()) {
    return !parameterized || IsValueParameterized(test);
  }
  return parameterized == IsValueParameterized(test) &&
         test.type_param() == nullptr &&
         std::string_view(test.file()) == declaration.file;
}

absl::Status CurrentExceptionIn(std::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrCat(what, " threw ", DescribeCurrentException().ToString()));
}

std::vector<Judgement> JudgeEach(const std::vector<Requirement>& requirements,
                                 const Machine& machine) {
  std::vector<Judgement> judgements;
  judgements.reserve(requirements.size());
  for (const Requirement& each : requirements)
    judgements.push_back({each.internal_demand(), each(machine)});
  return judgements;
}

std::vector<Requirement> Implied(const Case& test_case, int nodes) {
  if (!test_case.status.ok() || test_case.world == nullptr) return {};
  return ImpliedRequirements(test_case.world->options, test_case.shape,
                             linked_adapter != nullptr, nodes);
}

std::vector<std::shared_ptr<Declared>> DeclaredFor(const Case& test_case) {
  std::vector<std::shared_ptr<Declared>> all = test_case.conditions;
  if (test_case.world != nullptr) all.insert(all.begin(), test_case.world);
  return all;
}

}  // namespace

// GoogleTest names a suite "[Prefix/]Fixture[/Type]".
std::string_view FixtureOf(const testing::TestInfo& test) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(test.test_suite_name(), '/');
  const bool typed = test.type_param() != nullptr && parts.size() > 1;
  return parts[parts.size() - (typed ? 2 : 1)];
}

std::string FullName(const testing::TestInfo& test) {
  return absl::StrCat(test.test_suite_name(), ".", test.name());
}

std::vector<Demand> DemandsOf(const Case& test_case, int nodes) {
  std::vector<Demand> demands;
  for (const Requirement& each : Implied(test_case, nodes))
    demands.push_back(each.internal_demand());
  for (const std::shared_ptr<Declared>& declared : DeclaredFor(test_case)) {
    for (const Requirement& each : declared->options.requirements)
      demands.push_back(each.internal_demand());
  }
  return demands;
}

absl::StatusOr<std::vector<Judgement>> JudgeRequirements(const Machine& machine,
                                                         const Case& test_case,
                                                         int nodes) {
  if (!test_case.status.ok()) return test_case.status;
  std::vector<Judgement> all = JudgeEach(Implied(test_case, nodes), machine);
  for (const std::shared_ptr<Declared>& declared : DeclaredFor(test_case)) {
    std::optional<std::vector<Judgement>>& own = declared->judgements;
    if (declared->status.ok() && !own) {
      try {
        own = JudgeEach(declared->options.requirements, machine);
      } catch (...) {
        declared->status = CurrentExceptionIn("a requirement");
      }
    }
    if (!own) return declared->status;
    all.insert(all.end(), own->begin(), own->end());
  }
  return all;
}

bool IsInvalid(const Case& test_case) {
  return !test_case.status.ok() ||
         std::ranges::any_of(DeclaredFor(test_case), [](const auto& declared) {
           return !declared->status.ok();
         });
}

void Plan::Add(const Declaration& declaration) {
  const std::pair key(Unqualified(declaration.fixture), declaration.test);
  // A declaration in a header arrives once for each file that includes it.
  const auto [first, last] = entries_.equal_range(key);
  if (std::none_of(first, last, [&](const auto& entry) {
        const Declaration& other = entry.second.declaration;
        return PlaceOf(other) == PlaceOf(declaration) &&
               (other.world == nullptr) == (declaration.world == nullptr);
      })) {
    entries_.emplace(key, Entry{.declaration = declaration});
  }
}

void Plan::TakeNewTests(bool may_rename) {
  for (testing::TestSuite* suite : AllSuites()) {
    const std::vector<testing::TestInfo*> before = TestsOf(*suite);
    std::vector<testing::TestInfo*> after;
    for (testing::TestInfo* test : before) {
      if (seen_.contains(test)) {
        after.push_back(test);
        continue;
      }
      for (testing::TestInfo* taken : TakeTest(*suite, *test, may_rename)) {
        seen_.insert(taken);
        after.push_back(taken);
      }
    }
    if (may_rename) GroupForReuse(after);
    if (after != before) SetTests(*suite, after);
  }
}

std::vector<testing::TestInfo*> Plan::TakeTest(testing::TestSuite& suite,
                                               testing::TestInfo& test,
                                               bool may_rename) {
  const std::vector<Entry*> entries = EntriesFor(test);
  if (entries.empty()) return {&test};

  Case common{.suite = &suite,
              .test = &test,
              .make_fixture = MakerOf(test),
              .hooks = HooksOf(suite)};
  const Declaration* chosen = nullptr;
  for (Entry* entry : entries) {
    const Declaration& declaration = entry->declaration;
    entry->used = true;
    if (declaration.world == nullptr) {
      common.conditions.push_back(ValueOf(*entry, test));
    } else if (chosen == nullptr) {
      chosen = &declaration;
      common.world = ValueOf(*entry, test);
      common.status = common.world->status;
    } else if (chosen->test == declaration.test) {
      common.status = absl::InvalidArgumentError(
          absl::StrCat("the test has two worlds, from ", PlaceOf(*chosen),
                       " and from ", PlaceOf(declaration)));
    }
  }

  std::vector<CaseShape> shapes(1);
  if (common.world != nullptr && common.status.ok()) {
    absl::StatusOr<std::vector<CaseShape>> found =
        ShapesOf(common.world->options);
    if (found.ok() && found->size() > 1 && !may_rename) {
      found = absl::FailedPreconditionError(
          "a test with several cases must be registered before "
          "lockstep::Init()");
    }
    common.status = found.status();
    if (found.ok()) shapes = *std::move(found);
  }

  if (!shapes[0].suffix.empty()) split_tests_.push_back(FullName(test));
  std::vector<testing::TestInfo*> tests;
  for (const CaseShape& shape : shapes) {
    Case test_case = common;
    test_case.shape = shape;
    if (!shape.suffix.empty()) {
      test_case.test = AddCopy(suite, test, test.name() + shape.suffix);
    }
    tests.push_back(test_case.test);
    // Ranks find their test by name, but GoogleTest allows duplicate names.
    std::string name = FullName(*test_case.test);
    while (cases_.contains(name)) name += '\'';
    by_test_[tests.back()] =
        &cases_.emplace(name, std::move(test_case)).first->second;
  }
  return tests;
}

void Plan::GroupForReuse(std::vector<testing::TestInfo*>& tests) const {
  std::ranges::stable_sort(tests, {}, [&](const testing::TestInfo* test) {
    const Case& own = CaseOf(*test);
    const bool reuses = own.world != nullptr && own.world->options.reuse;
    return reuses ? std::pair(own.shape.size, own.shape.backend)
                  : std::pair(0, Backend::kGloo);
  });
}

// Entries for the test itself come before those for its suite.
std::vector<Plan::Entry*> Plan::EntriesFor(const testing::TestInfo& test) {
  const std::string_view name = test.name();
  std::vector<Entry*> found;
  for (const std::string_view key :
       {name.substr(0, name.find('/')), std::string_view()}) {
    const auto [first, last] = entries_.equal_range({FixtureOf(test), key});
    for (auto entry = first; entry != last; ++entry) {
      if (Applies(entry->second.declaration, test)) {
        found.push_back(&entry->second);
      }
    }
  }
  return found;
}

std::shared_ptr<Declared> Plan::ValueOf(Entry& entry,
                                        const testing::TestInfo& test) const {
  const Declaration& declaration = entry.declaration;
  const bool varies =
      declaration.select_parameter != nullptr && declaration.world != nullptr;
  if (entry.value != nullptr && !varies) return entry.value;

  entry.value = std::make_shared<Declared>();
  try {
    if (varies) declaration.select_parameter(test);
    if (declaration.world != nullptr) {
      WorldOptions& world = entry.value->options;
      world = declaration.world().internal_options();
      if (backend_ && world.group && linked_adapter != nullptr)
        world.backends = {*backend_};
    } else {
      entry.value->options.requirements = declaration.requirements();
    }
  } catch (...) {
    entry.value->status = CurrentExceptionIn(
        declaration.world != nullptr ? "the World" : "a requirement");
  }
  return entry.value;
}

absl::Status Plan::CheckAllUsed() const {
  for (const auto& [key, entry] : entries_) {
    if (entry.used || !entry.declaration.test.empty()) continue;
    return absl::NotFoundError(absl::StrCat(
        PlaceOf(entry.declaration), ": ",
        entry.declaration.world != nullptr ? "DIST_SUITE" : "SUITE_IF",
        " names ", key.first,
        ", but this program has no test in a suite of that name"));
  }
  return absl::OkStatus();
}

bool Plan::HasSuiteWorld(std::string_view fixture) const {
  const auto [first, last] = entries_.equal_range({fixture, ""});
  return std::any_of(first, last, [](const auto& entry) {
    return entry.second.declaration.world != nullptr;
  });
}

const Case* Plan::Find(const std::string& name) const {
  const auto found = cases_.find(name);
  return found == cases_.end() ? nullptr : &found->second;
}

const Case& Plan::CaseOf(const testing::TestInfo& test) const {
  const auto found = by_test_.find(&test);
  return found == by_test_.end() ? plain_ : *found->second;
}

}  // namespace lockstep::internal::inline plan
