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

// The most that any of the demands asks for.
int GpusFor(const std::vector<Demand>& demands);

class Selection {
 public:
  // Such as "gpus:2,-standalone". "none" gives an empty one.
  static std::optional<Selection> Parse(std::string_view text);

  bool empty() const { return terms_.empty(); }
  const std::string& text() const { return text_; }

  // Whether no term with a minus fits the demands, and one without does, if
  // there is any such term.
  bool Covers(const std::vector<Demand>& demands) const;

 private:
  struct Term {
    bool Fits(const std::vector<Demand>& demands) const;

    std::string topic;  // Or "all".
    bool excludes = false;
    int most_gpus = INT_MAX;
    std::string words;  // That a predicate's need must have.
  };

  static std::optional<Term> ParseTerm(std::string_view text);

  std::string text_;
  std::vector<Term> terms_;
};

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_SELECTION_H_
