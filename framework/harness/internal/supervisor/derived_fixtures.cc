#include "lockstep/harness/internal/supervisor/derived_fixtures.h"

#include <cxxabi.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline supervisor {
namespace {

using testing::internal::TypeId;

// Returns "B" for "a::B<c::D>", which is the name of a suite of that class.
std::string ShortName(const std::type_info& type) {
  std::string name;
  int depth = 0;
  for (const char letter : NameOf(type)) {
    if (letter == '<') ++depth;
    if (depth == 0) name += letter;
    if (letter == '>') --depth;
  }
  return name.substr(name.rfind(':') + 1);
}

// Appends the names of all base classes of `type`, depth first.
void AddBases(const std::type_info& type, std::vector<std::string>& names) {
  std::vector<const std::type_info*> bases;
  if (const auto* one = dynamic_cast<const abi::__si_class_type_info*>(&type))
    bases.push_back(one->__base_type);
  if (const auto* many =
          dynamic_cast<const abi::__vmi_class_type_info*>(&type)) {
    const abi::__base_class_type_info* const infos = many->__base_info;
    for (unsigned i = 0; i < many->__base_count; ++i)
      bases.push_back(infos[i].__base_type);
  }
  for (const std::type_info* base : bases) {
    if (*base == typeid(testing::Test)) continue;
    names.push_back(ShortName(*base));
    AddBases(*base, names);
  }
}

// Returns the name of the suite's fixture class, and then those of its bases.
std::vector<std::string> BasesOf(const testing::Test& fixture) {
  // We avoid typeid, which would crash for a class that was compiled without
  // RTTI.
  const auto* const table =
      *reinterpret_cast<const std::type_info* const* const*>(&fixture);
  std::vector<std::string> names;
  if (table[-1] != nullptr) AddBases(*table[-1], names);
  return names;
}

// `distributed` has the fixtures of the DIST_SUITEs, by their names.
void RefuseIfDerived(const testing::TestInfo& test,
                     const testing::Test& fixture,
                     const std::map<std::string, TypeId>& distributed) {
  const std::string own(FixtureOf(test));
  const std::vector<std::string> bases = BasesOf(fixture);
  // A DIST_SUITE of an alias leaves the tests under the class's own name plain.
  const bool under_an_alias = bases.empty() || bases[0] != own;
  for (const auto& [name, id] : distributed) {
    const bool same_class = id == FixtureIdOf(test);
    if (same_class ? !under_an_alias : std::ranges::count(bases, name) == 0)
      continue;
    return ReportError(
        &test,
        absl::StrCat(
            own, same_class ? " is another name of " : " derives from ", name,
            ", which has a DIST_SUITE, but its tests would run "
            "without ranks. Give it a world: DIST_SUITE(",
            own, ", lockstep::World(...))"),
        testing::TestPartResult::kFatalFailure);
  }
}

}  // namespace

void RefuseDerivedFixtures(const Plan& plan) {
  const auto distributed = std::make_shared<std::map<std::string, TypeId>>();
  std::vector<testing::TestInfo*> plain;
  for (const testing::TestSuite* suite : AllSuites()) {
    for (testing::TestInfo* test : TestsOf(*suite)) {
      if (FixtureIdOf(*test) == testing::internal::GetTestTypeId()) continue;
      if (plan.CaseOf(*test).world == nullptr) {
        plain.push_back(test);
      } else if (plan.HasSuiteWorld(FixtureOf(*test))) {
        distributed->emplace(FixtureOf(*test), FixtureIdOf(*test));
      }
    }
  }
  if (distributed->empty()) return;
  for (testing::TestInfo* test : plain) {
    SetMaker(*test, [test, distributed, make = MakerOf(*test)] {
      testing::Test* const fixture = make();
      RefuseIfDerived(*test, *fixture, *distributed);
      return fixture;
    });
  }
}

}  // namespace lockstep::internal::inline supervisor
