#include "lockstep/cluster/internal/variables.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline cluster {
namespace {

constexpr int kMostRanks = 1 << 24;

}  // namespace

std::optional<Named<std::string>> VariableReader::Text(Names names) const {
  for (const std::string_view name : names) {
    const auto found = variables_.find(std::string(name));
    if (found == variables_.end()) continue;
    const std::string_view value = absl::StripAsciiWhitespace(found->second);
    if (!value.empty()) return {{found->first, std::string(value)}};
  }
  return std::nullopt;
}

std::optional<Named<int64_t>> VariableReader::InRange(Names names,
                                                      int64_t least,
                                                      int64_t most) {
  const std::optional<Named<std::string>> text = Text(names);
  if (!text) return std::nullopt;
  int64_t value;
  if (absl::SimpleAtoi(text->value, &value) && value >= least &&
      value <= most) {
    return {{text->name, value}};
  }
  AddError(absl::StrCat(text->name, " is \"", absl::CEscape(text->value),
                        "\", and must be a whole number from ", least, " to ",
                        most));
  return std::nullopt;
}

Number VariableReader::From(int least, Names names) {
  const auto number = InRange(names, least, kMostRanks);
  if (!number) return std::nullopt;
  return {{number->name, static_cast<int>(number->value)}};
}

bool VariableReader::Flag(std::string_view name) {
  const std::optional<Named<std::string>> text = Text({name});
  bool value = false;
  if (text && !absl::SimpleAtob(text->value, &value)) {
    AddError(absl::StrCat(name, " is \"", absl::CEscape(text->value),
                          "\", and must be true or false"));
  }
  return value;
}

void VariableReader::RequireBelow(const Number& small, const Number& large) {
  if (!small || !large || small->value < large->value) return;
  AddError(absl::StrCat(Show(*small), " must be less than ", Show(*large)));
}

void VariableReader::RequireAtMost(const Number& small, const Number& large) {
  if (!small || !large || small->value <= large->value) return;
  AddError(absl::StrCat(Show(*small), " must not exceed ", Show(*large)));
}

void VariableReader::AddError(std::string_view message) {
  status_.Update(absl::InvalidArgumentError(message));
}

std::string Show(const Named<int>& number) {
  return absl::StrCat(number.name, "=", number.value);
}

}  // namespace lockstep::internal::inline cluster
