#include "lockstep/harness/internal/plan/cases.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal::inline plan {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxPhases = 64;

template <typename T>
bool HasRepeats(const std::vector<T>& values) {
  return std::set(values.begin(), values.end()).size() < values.size();
}

std::string FindMistakeInFaults(const WorldOptions& world) {
  constexpr size_t kMaxFaults = 64;
  const int64_t size = std::ranges::min(world.sizes);
  if (world.schedules < 0 || world.schedules > kMaxSchedules) {
    return absl::StrCat("Explore() is ", world.schedules,
                        ", and must be from 0 to ", kMaxSchedules);
  }
  if (world.faults.size() > kMaxFaults) {
    return absl::StrCat("the World has more than ", kMaxFaults, " faults");
  }
  for (const PlannedFault& fault : world.faults) {
    if (const std::string mistake = MistakeIn(fault, PhaseSizes(size, world));
        !mistake.empty()) {
      return absl::StrCat("cannot ", FaultText(fault), ": ", mistake);
    }
  }
  if (std::ranges::count_if(world.faults, &PlannedMoment::each,
                            &PlannedFault::moment) > 1)
    return "the World has several faults at each call, and can have one";
  for (const int rank : world.expected_deaths) {
    if (rank < 0 || rank >= size) {
      return absl::StrCat("ExpectDeath() names rank ", rank,
                          ", and the ranks are 0 to ", size - 1);
    }
  }
  return "";
}

// Returns what is wrong with `world`, or "" if it is valid.
std::string FindMistake(const WorldOptions& world) {
  if (world.sizes.empty()) return "the World has no size: write World(2)";
  for (const int64_t size : world.sizes) {
    if (size < 1 || size > kMaxWorldSize) {
      return absl::StrCat("the world size is ", size,
                          ", and must be from 1 to ", kMaxWorldSize);
    }
  }
  for (const int64_t size : world.later_sizes) {
    if (size < 1 || size > kMaxWorldSize) {
      return absl::StrCat("the size in Then() is ", size,
                          ", and must be from 1 to ", kMaxWorldSize);
    }
  }
  if (world.later_sizes.size() >= kMaxPhases)
    return absl::StrCat("the World has more than ", kMaxPhases, " phases");
  if (HasRepeats(world.sizes)) return "the World names a size twice";
  if (std::ranges::any_of(world.backends, [](Backend backend) {
        return static_cast<size_t>(backend) >= std::size(kBackendNames);
      })) {
    return "the World names a backend that does not exist";
  }
  if (HasRepeats(world.backends)) return "the World names a backend twice";
  if (world.timeout <= absl::ZeroDuration()) {
    return absl::StrCat("the Timeout() is ",
                        absl::FormatDuration(world.timeout),
                        ", and must be positive");
  }
  if (world.threads < 1 || world.threads > kMaxThreads) {
    return absl::StrCat("Threads() is ", world.threads,
                        ", and must be from 1 to ", kMaxThreads);
  }
  if (world.failure && world.failure->kinds.empty()) {
    return "FailsWithAnyOf() names no kind";
  }
  size_t bytes = 0;
  for (const auto& [name, value] : world.variables) {
    if (name.empty() || name.find('=') != std::string::npos ||
        (name + value).find('\0') != std::string::npos) {
      return absl::StrCat("Env(\"", name,
                          "\", ...) needs a name without '=', and no NUL byte");
    }
    bytes += name.size() + value.size() + 2;
  }
  if (bytes > size_t{64} * 1024) {
    return "the Env() variables have more than 64 KiB together";
  }
  return FindMistakeInFaults(world);
}

}  // namespace

absl::StatusOr<std::vector<CaseShape>> ShapesOf(const WorldOptions& world) {
  if (const std::string mistake = FindMistake(world); !mistake.empty()) {
    return absl::InvalidArgumentError(mistake);
  }
  std::vector<CaseShape> shapes;
  for (const int64_t size : world.sizes) {
    for (const Backend backend : world.backends) {
      std::string suffix;
      if (world.sizes.size() > 1) absl::StrAppend(&suffix, "/", size, "ranks");
      if (world.backends.size() > 1) {
        absl::StrAppend(&suffix, "/", CaseName(backend));
      }
      shapes.push_back({.suffix = suffix,
                        .size = static_cast<int>(size),
                        .backend = backend});
    }
  }
  return shapes;
}

std::vector<Requirement> ImpliedRequirements(const WorldOptions& world,
                                             const CaseShape& shape,
                                             bool with_libtorch, int nodes) {
  std::vector<Requirement> requirements;
  const bool nccl = IsRealNccl(shape.backend);
  if (shape.backend == Backend::kNccl || world.all_gpus) {
    const auto size =
        static_cast<int>(std::ranges::max(PhaseSizes(shape.size, world)));
    requirements.push_back(MinGpus((size + nodes - 1) / nodes));
  } else if (UsesGpus(shape.backend)) {
    requirements.push_back(MinGpus(1));
  }
  if (world.group && with_libtorch) {
    requirements.push_back(BuiltWith(Feature::kDistributed));
    requirements.push_back(BuiltWith(nccl ? Feature::kNccl : Feature::kGloo));
  }
  return requirements;
}

std::string FilterForCases(std::string_view filter,
                           const std::vector<std::string>& split_tests) {
  std::vector<std::string> halves =
      absl::StrSplit(filter, absl::MaxSplits('-', 1));
  for (std::string& half : halves) {
    const std::vector<std::string> patterns = absl::StrSplit(half, ':');
    for (const std::string& test : split_tests) {
      const auto matches_only_it = [&](const std::string& pattern) {
        return !pattern.ends_with('*') &&
               fnmatch(pattern.c_str(), test.c_str(), FNM_NOESCAPE) == 0;
      };
      if (std::ranges::any_of(patterns, matches_only_it)) {
        absl::StrAppend(&half, ":", test, "/*");
      }
    }
  }
  return absl::StrJoin(halves, "-");
}

}  // namespace lockstep::internal::inline plan
