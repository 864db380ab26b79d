// Lists of requirements, as --lockstep_select and --lockstep_require take them.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_SELECTION_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_SELECTION_H_

#include <climits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/runif/requirement.h"

namespace lockstep::internal::inline harness {

// Returns the largest number of GPUs that any of the demands asks for.
int GpusFor(const std::vector<Demand>& demands);

class Selection {
 public:
  // Parses a list such as "gpus:2,-standalone". "none" gives an empty
  // selection.
  static std::optional<Selection> Parse(std::string_view text);

  bool empty() const { return terms_.empty(); }
  const std::string& text() const { return text_; }

  // Returns false if a term with a minus matches the demands. Otherwise returns
  // true if a term without a minus matches them, or if there is no such term.
  bool Covers(const std::vector<Demand>& demands) const;

 private:
  struct Term {
    bool Fits(const std::vector<Demand>& demands) const;

    std::string topic;  // One of kTopics, or "all".
    bool excludes = false;
    int most_gpus = INT_MAX;
    std::string words;  // Text that a predicate's description must contain.
  };

  static std::optional<Term> ParseTerm(std::string_view text);

  std::string text_;
  std::vector<Term> terms_;
};

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_SELECTION_H_
