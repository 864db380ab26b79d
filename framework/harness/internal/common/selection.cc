#include "lockstep/harness/internal/common/selection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep::internal::inline harness {

int GpusFor(const std::vector<Demand>& demands) {
  int gpus = 0;
  for (const Demand& demand : demands) gpus = std::max(gpus, demand.gpus);
  return gpus;
}

std::optional<Selection::Term> Selection::ParseTerm(std::string_view text) {
  Term term;
  text = absl::StripAsciiWhitespace(text);
  term.excludes = absl::ConsumePrefix(&text, "-");
  const size_t colon = text.find(':');
  const std::string name(absl::StripAsciiWhitespace(text.substr(0, colon)));
  for (const std::string_view topic : kTopics) {
    if (topic == name || topic == name + "s" ||
        std::string(topic) + "s" == name)
      term.topic = topic;
  }
  if (name == "all") term.topic = name;
  if (term.topic.empty()) return std::nullopt;
  if (colon == std::string_view::npos) return term;

  term.words = absl::StripAsciiWhitespace(text.substr(colon + 1));
  if (term.topic == "predicate" && !term.words.empty()) return term;
  if (term.topic == "gpus" &&
      absl::SimpleAtoi(std::exchange(term.words, ""), &term.most_gpus) &&
      term.most_gpus > 0) {
    return term;
  }
  return std::nullopt;
}

std::optional<Selection> Selection::Parse(std::string_view text) {
  Selection selection;
  selection.text_ = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  if (selection.text_ == "none") return selection;
  // An empty term is refused. It usually comes from "a, b", which the shell has
  // split at the space.
  for (const std::string_view word : absl::StrSplit(selection.text_, ',')) {
    std::optional<Term> term = ParseTerm(word);
    if (!term) return std::nullopt;
    selection.terms_.push_back(*std::move(term));
  }
  return selection;
}

bool Selection::Term::Fits(const std::vector<Demand>& demands) const {
  if (topic == "all") return true;
  if (topic == "gpus")
    return GpusFor(demands) > 0 && GpusFor(demands) <= most_gpus;
  return std::ranges::any_of(demands, [&](const Demand& demand) {
    return demand.topic == topic &&
           absl::StrContainsIgnoreCase(demand.need, words);
  });
}

bool Selection::Covers(const std::vector<Demand>& demands) const {
  bool fits = std::ranges::all_of(terms_, &Term::excludes);
  for (const Term& term : terms_) {
    if (!term.Fits(demands)) continue;
    if (term.excludes) return false;
    fits = true;
  }
  return fits;
}

}  // namespace lockstep::internal::inline harness
