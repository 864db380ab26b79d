#include "lockstep/launch/start_method.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/runif/machine.h"

namespace lockstep {
namespace {

constexpr StartMethod kAll[] = {StartMethod::kSpawn, StartMethod::kFork,
                                StartMethod::kForkServer};

template <typename Methods>
std::string List(const Methods& methods) {
  return absl::StrJoin(methods, ", ", [](std::string* out, StartMethod method) {
    absl::StrAppend(out, NameOf(method));
  });
}

}  // namespace

std::string_view NameOf(StartMethod method) {
  if (method == StartMethod::kSpawn) return "spawn";
  return method == StartMethod::kFork ? "fork" : "forkserver";
}

StartMethod ParseStartMethod(std::string_view name) {
  for (const StartMethod method : kAll) {
    if (internal::NormalizeName(name) == NameOf(method)) return method;
  }
  throw std::invalid_argument(absl::StrCat("there is no start method \"",
                                           absl::CEscape(name),
                                           "\". There are: ", List(kAll)));
}

std::vector<StartMethod> AvailableStartMethods() {
  if (internal::ThisPlatform() == Platform::kWindows)
    return {StartMethod::kSpawn};
  return {std::begin(kAll), std::end(kAll)};
}

void internal::RequireAvailable(StartMethod method) {
  const std::vector<StartMethod> available = AvailableStartMethods();
  if (std::ranges::count(available, method) > 0) return;
  throw std::invalid_argument(
      absl::StrCat("this platform lacks the start method \"", NameOf(method),
                   "\". It has: ", List(available)));
}

}  // namespace lockstep
