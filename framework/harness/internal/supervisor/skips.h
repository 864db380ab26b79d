// Keeps skips from going unnoticed, by a summary and by --lockstep_require.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SKIPS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SKIPS_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "lockstep/harness/internal/common/selection.h"
#include "lockstep/harness/internal/plan/plan.h"

namespace lockstep::internal::inline supervisor {

class Skips {
 public:
  // Notes the requirements that `test` lacks, if any, and returns the reason to
  // skip it.
  std::string NoteRequirements(const testing::TestInfo& test,
                               const std::vector<Judgement>& judgements);

  bool LacksRequirement(const testing::TestInfo& test) const {
    return lacking_.contains(&test);
  }

  // Call this for the current test as it ends. If it skipped and `required`
  // covers what it lacked, it fails instead.
  void Review(const testing::TestInfo& test, const Selection& required);

  // Returns the skips so far, grouped by reason, or an empty string.
  std::string Summary() const;

 private:
  std::map<const testing::TestInfo*, std::vector<Demand>> lacking_;
  std::map<std::string, std::set<std::string>> tests_by_reason_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SKIPS_H_
