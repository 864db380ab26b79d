// Keeps skips from going unnoticed.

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
  // Returns the reason to skip `test`, or nothing if it lacks nothing.
  std::string Foresee(const testing::TestInfo& test,
                      const std::vector<Judgement>& judgements);

  bool IsForeseen(const testing::TestInfo& test) const {
    return lacking_.contains(&test);
  }

  // For the current test, as it ends. If it skipped and `required` covers that,
  // it fails instead.
  void Review(const testing::TestInfo& test, const Selection& required);

  // The skips so far, grouped by reason. Empty if there were none.
  std::string Summary() const;

 private:
  std::map<const testing::TestInfo*, std::vector<Demand>> lacking_;
  std::map<std::string, std::set<std::string>> tests_by_reason_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SKIPS_H_
