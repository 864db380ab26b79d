#include "lockstep/harness/internal/supervisor/phases.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline supervisor {
namespace {

bool CanFireAfter(int phase, const std::vector<int64_t>& sizes,
                  const PlannedFault& fault) {
  while (++phase < std::ssize(sizes)) {
    if (CanFireIn(phase, sizes[phase], fault)) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<RunResult> RunPhases(
    RunOptions options, const std::vector<int64_t>& sizes,
    absl::FunctionRef<absl::StatusOr<RunResult>(const RunOptions&)> run) {
  Assignment& assignment = options.assignment;
  InjectionPlan& plan = assignment.injection_plan;
  std::vector<PlannedFault> faults = std::move(plan.faults);
  std::vector<TestRecord> earlier;
  for (int phase = 0;; ++phase) {
    assignment.history.phase = phase;
    assignment.world_size = static_cast<int>(sizes[phase]);
    plan.has_next_phase = phase + 1 < std::ssize(sizes);
    plan.faults.clear();
    std::vector<PlannedFault*> planned;
    for (PlannedFault& fault : faults) {
      if (fault.has_fired || !CanFireIn(phase, sizes[phase], fault)) continue;
      planned.push_back(&fault);
      plan.faults.emplace_back(fault).optional |=
          CanFireAfter(phase, sizes, fault);
    }
    LOCKSTEP_ASSIGN_OR_RETURN(RunResult result, run(options));
    for (int i = 0; i < std::ssize(planned); ++i)
      planned[i]->has_fired = result.record.HasFired(i);
    if (!plan.has_next_phase || !result.Passed()) {
      for (const PlannedFault& fault : faults) {
        if (!fault.has_fired && !fault.optional &&
            CanFireAfter(phase, sizes, fault))
          result.verdict.unmet_plans.push_back(NeverFiredText(
              fault, absl::StrCat("the test ended in phase ", phase)));
      }
      result.earlier_phases = std::move(earlier);
      return result;
    }
    plan.expected_deaths.clear();
    earlier.push_back(std::move(result.record));
  }
}

std::vector<std::string> NotesOnPhases(const RunResult& result) {
  const size_t phase = result.earlier_phases.size();
  if (phase == 0 && !result.record.injection_plan.has_next_phase) return {};
  const size_t size = result.record.ranks.size();
  std::vector<std::string> notes = {
      absl::StrCat("this was in phase ", phase, ", with ", size,
                   size == 1 ? " rank" : " ranks")};
  for (size_t i = 0; i < phase; ++i) {
    for (const std::string& fault : InjectedFaults(result.earlier_phases[i]))
      notes.push_back(absl::StrCat("in phase ", i, ", ", fault));
  }
  return notes;
}

}  // namespace lockstep::internal::inline supervisor
