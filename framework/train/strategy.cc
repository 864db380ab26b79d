#include "lockstep/train/strategy.h"

#include <array>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/internal/base/text.h"

namespace lockstep {
namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 6> kNames = {
    "single", "ddp", "ddp_cpu", "ddp2", "ddp_spawn", "ddp_fork"};

}  // namespace

std::string_view NameOf(Strategy strategy) {
  return kNames.at(static_cast<size_t>(strategy));
}

Strategy ParseStrategy(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (internal::NormalizeName(name) == internal::NormalizeName(kNames[i]))
      return static_cast<Strategy>(i);
  }
  throw std::invalid_argument(
      absl::StrCat("there is no strategy \"", absl::CEscape(name),
                   "\". There are: ", absl::StrJoin(kNames, ", ")));
}

}  // namespace lockstep
