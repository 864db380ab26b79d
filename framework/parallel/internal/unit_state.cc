#include "lockstep/parallel/internal/unit_state.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline parallel {

std::optional<std::string> WhyNotAllowed(std::string_view action,
                                         std::string_view unit, UnitState state,
                                         UnitState next) {
  const bool backward = next == UnitState::kBackward;
  if (state == UnitState::kIdle || (backward && state == next)) {
    return std::nullopt;
  }
  // In the order of the enumerators.
  constexpr std::array<std::pair<const char*, const char*>, 4> kWords = {
      {{"idle", ""},
       {"forward", "the forward"},
       {"backward", "the backward"},
       {"summoned", "the SummonFullParams or Apply"}}};
  const auto& [name, scope] = kWords.at(static_cast<size_t>(state));
  return absl::StrCat(action, ": ", unit, " is expected to be in states {idle",
                      backward ? ", backward" : "", "}, but is in state ", name,
                      ". Wait until ", scope, " has ended");
}

}  // namespace lockstep::internal::inline parallel
