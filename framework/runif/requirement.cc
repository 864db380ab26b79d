#include "lockstep/runif/requirement.h"

#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

using Reason = std::optional<std::string>;

// These arrays are indexed by their enums.
constexpr std::array kPlatformNames = {"Linux", "macOS", "Windows"};
constexpr std::array kFeatureNames = {"CUDA", "distributed support", "Gloo",
                                      "NCCL", "RPC"};
constexpr std::array kSanitizerNames = {"AddressSanitizer", "MemorySanitizer",
                                        "ThreadSanitizer",
                                        "UndefinedBehaviorSanitizer"};

const char* Name(Platform value) {
  return kPlatformNames.at(static_cast<size_t>(value));
}
const char* Name(Feature value) {
  return kFeatureNames.at(static_cast<size_t>(value));
}
const char* Name(Sanitizer value) {
  return kSanitizerNames.at(static_cast<size_t>(value));
}

std::string FoundGpus(const Machine& machine) {
  if (machine.gpu_note.empty()) return absl::StrCat("found ", machine.gpus);
  return absl::StrCat("found ", machine.gpus, " (", machine.gpu_note, ")");
}

Version ParseVersion(std::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  std::string_view numbers = absl::StripPrefix(lower, "v");
  numbers = numbers.substr(0, numbers.find_first_of("+-abdr"));
  const std::vector<std::string_view> parts =
      absl::StrSplit(absl::StripSuffix(numbers, "."), '.');
  Version version = {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i >= version.size() || !absl::SimpleAtoi(parts[i], &version[i])) {
      throw std::invalid_argument(absl::StrCat(
          "\"", text, "\" is not a LibTorch version: write one like 2.12"));
    }
  }
  return version;
}

std::string Format(const Version& version) {
  return absl::StrJoin(version.begin(),
                       version.end() - (version.back() == 0 ? 1 : 0), ".");
}

std::string FoundLibTorch(const Machine& machine) {
  return "found " + (machine.libtorch ? Format(*machine.libtorch) : "none");
}

// `found`, if it is given, says what a machine has in place of the demand.
Requirement Demanding(const internal::Demand& demand,
                      std::function<bool(const Machine&)> holds,
                      std::string (*found)(const Machine&) = nullptr) {
  return {demand,
          [need = demand.need, holds = std::move(holds),
           found](const Machine& machine) -> Reason {
            if (holds(machine)) return std::nullopt;
            return absl::StrCat("needs ", need,
                                found != nullptr ? ", " + found(machine) : "");
          }};
}

}  // namespace

Requirement MinGpus(int count) {
  if (count < 0) {
    throw std::invalid_argument(
        absl::StrCat("MinGpus(", count, "): the count cannot be negative"));
  }
  return Demanding(
      {"gpus", absl::StrCat(count, count == 1 ? " GPU" : " GPUs"), count},
      [count](const Machine& machine) { return machine.gpus >= count; },
      FoundGpus);
}

Requirement GpuBf16() {
  return Demanding(
      {"gpus", "GPUs with bf16", 1},
      [](const Machine& machine) {
        return machine.gpus > 0 && machine.gpu_bf16;
      },
      [](const Machine& machine) {
        return machine.gpus > 0 ? "found one without" : FoundGpus(machine);
      });
}

Requirement OnlyOn(Platform platform) {
  return Demanding(
      {"platform", Name(platform)},
      [platform](const Machine& machine) {
        return machine.platform == platform;
      },
      [](const Machine& machine) {
        return absl::StrCat("found ", Name(machine.platform));
      });
}

Requirement SkipOn(Platform platform) {
  return Demanding(
      {"platform", absl::StrCat("a platform other than ", Name(platform))},
      [platform](const Machine& machine) {
        return machine.platform != platform;
      });
}

Requirement BuiltWith(Feature feature) {
  // A feature's topic is the first word of its name.
  const std::string name = Name(feature);
  return Demanding({absl::AsciiStrToLower(name.substr(0, name.find(' '))),
                    "a LibTorch built with " + name},
                   [feature](const Machine& machine) {
                     return machine.features.contains(feature);
                   });
}

Requirement MinLibTorch(std::string_view version) {
  const Version least = ParseVersion(version);
  return Demanding(
      {"libtorch", "LibTorch " + Format(least) + " or later"},
      [least](const Machine& machine) {
        return machine.libtorch && *machine.libtorch >= least;
      },
      FoundLibTorch);
}

Requirement LibTorchBelow(std::string_view version) {
  const Version bound = ParseVersion(version);
  return Demanding(
      {"libtorch", "LibTorch below " + Format(bound)},
      [bound](const Machine& machine) {
        return machine.libtorch && *machine.libtorch < bound;
      },
      FoundLibTorch);
}

Requirement NoSanitizer() {
  return Demanding(
      {"sanitizer", "a build without sanitizers"},
      [](const Machine& machine) { return machine.sanitizers.empty(); },
      [](const Machine& machine) {
        return absl::StrCat("found ", Name(*machine.sanitizers.begin()));
      });
}

Requirement NoSanitizer(Sanitizer sanitizer) {
  return Demanding(
      {"sanitizer", absl::StrCat("a build without ", Name(sanitizer))},
      [sanitizer](const Machine& machine) {
        return !machine.sanitizers.contains(sanitizer);
      });
}

Requirement WithSanitizer(Sanitizer sanitizer) {
  return Demanding(
      {"sanitizer", absl::StrCat("a build with ", Name(sanitizer))},
      [sanitizer](const Machine& machine) {
        return machine.sanitizers.contains(sanitizer);
      });
}

Requirement Standalone() {
  return Demanding({"standalone", "a standalone run (--lockstep_standalone)"},
                   [](const Machine& machine) { return machine.standalone; });
}

Requirement Predicate(std::string need, std::function<bool()> holds) {
  return Predicate(std::move(need), [holds = std::move(holds)](const Machine&) {
    return holds();
  });
}

Requirement Predicate(std::string need,
                      std::function<bool(const Machine&)> holds) {
  need = std::string(absl::StripPrefix(need, "needs "));
  return Demanding({"predicate", std::move(need)}, std::move(holds));
}

}  // namespace lockstep
