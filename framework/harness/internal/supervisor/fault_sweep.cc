#include "lockstep/harness/internal/supervisor/fault_sweep.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/supervisor/progress.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr int64_t kMaxFaultRuns = 10'000;

PlannedFault FaultAt(const FaultSite& site, PlannedFault fault) {
  fault.rank = site.rank;
  fault.moment.number = site.number;
  fault.moment.each = false;
  fault.phase = site.phase;
  return fault;
}

bool Covers(const PlannedFault& fault, const FaultSite& site) {
  return (fault.rank == kEachRank || fault.rank == site.rank) &&
         fault.phase.value_or(site.phase) == site.phase;
}

// Whether the swept fault has fired in the run, in the phase that was meant.
bool FiredAtItsSite(const PlannedFault& swept, const RunResult& result) {
  const FaultSite& site = result.variation.fault_site.value();
  const std::vector<const TestRecord*> records = result.Records();
  if (site.phase >= std::ssize(records)) return false;
  const TestRecord& record = *records[site.phase];
  const PlannedFault wanted = FaultAt(site, swept);
  for (int i = 0; i < std::ssize(record.injection_plan.faults); ++i) {
    const PlannedFault& fault = record.injection_plan.faults[i];
    if (fault.action == wanted.action && fault.rank == wanted.rank &&
        fault.moment == wanted.moment && record.HasFired(i))
      return true;
  }
  return false;
}

// Returns the last site of each rank in each phase.
absl::StatusOr<std::vector<FaultSite>> LastSites(const PlannedFault& fault,
                                                 const RunResult& plain) {
  std::vector<FaultSite> sites;
  int phase = 0;
  for (const TestRecord* record : plain.Records()) {
    for (int rank = 0; rank < std::ssize(record->ranks); ++rank) {
      const RankRecord& own = record->ranks[rank];
      const FaultSite last{rank, own.event_counts.swept_calls, phase};
      if (!Covers(fault, last)) continue;
      if (own.absence == Absence::kDied || own.restarts > 0) {
        return absl::InvalidArgumentError(
            absl::StrCat("cannot ", FaultText(fault), ": rank ", rank,
                         " dies or is restarted in any case, so its calls "
                         "cannot be counted. Name another rank"));
      }
      sites.push_back(last);
    }
    ++phase;
  }
  return sites;
}

// Adds notes to a run of the sweep that has failed, after the test had survived
// the fault at `survived` other calls.
void ExplainFailure(const PlannedFault& fault, int64_t survived,
                    RunResult& result) {
  const std::string which =
      FaultText(FaultAt(result.variation.fault_site.value(), fault));
  if (!result.HarnessErrorText().empty()) {
    result.notes = {"that was in the run that was to " + which};
  } else if (FiredAtItsSite(fault, result)) {
    result.notes = {
        "the first fault that the test does not survive: " + which,
        absl::StrCat("it passed without the fault, and with the fault at ",
                     survived, " other calls")};
  } else {
    result.verdict.unmet_plans.push_back(
        NeverFiredText(fault, "the test failed before that"));
    result.notes = {
        "it failed before its fault fired, though it had passed without it, so "
        "it may fail by chance: try --gtest_repeat"};
  }
}

}  // namespace

const PlannedFault* SweptFault(const std::vector<PlannedFault>& faults) {
  const auto found =
      std::ranges::find_if(faults, &PlannedMoment::each, &PlannedFault::moment);
  return found == faults.end() ? nullptr : &*found;
}

std::vector<PlannedFault> FaultsOfRun(std::vector<PlannedFault> faults,
                                      const std::optional<FaultSite>& site) {
  for (PlannedFault& fault : faults) {
    if (!fault.moment.each) continue;
    fault.optional = true;
    if (site) fault = FaultAt(*site, fault);
  }
  return faults;
}

absl::StatusOr<RunResult> SweepFault(const PlannedFault& fault, RunResult plain,
                                     RunVariation run) {
  if (!plain.Passed()) {
    plain.verdict.unmet_plans.push_back(
        NeverFiredText(fault, "the run without it did not pass"));
    return plain;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<FaultSite> last_sites,
                            LastSites(fault, plain));
  int64_t calls = 0;
  for (const FaultSite& last : last_sites) calls += last.number;
  if (calls > kMaxFaultRuns) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot ", FaultText(fault), ": there are ", calls,
                     " calls, and the limit is ", kMaxFaultRuns,
                     ". Make the test shorter, or name one rank"));
  }

  Progress progress;
  for (const FaultSite& last : last_sites) {
    for (FaultSite site{last.rank, 1, last.phase}; site.number <= last.number;
         ++site.number) {
      progress.Say("the test has survived ", plain.fault_runs, " of ", calls,
                   " faults");
      LOCKSTEP_ASSIGN_OR_RETURN(RunResult result, run({.fault_site = site}));
      const bool fired = FiredAtItsSite(fault, result);
      if (result.verdict.skip) {
        return absl::FailedPreconditionError(absl::StrCat(
            "the test skipped in the run that was to ",
            FaultText(FaultAt(site, fault)), ", and not without the fault"));
      }
      if (!result.verdict.causes.empty()) {
        result.schedules = plain.schedules;
        result.fault_runs = plain.fault_runs + (fired ? 1 : 0);
        ExplainFailure(fault, plain.fault_runs, result);
        return result;
      }
      if (fired) ++plain.fault_runs;
    }
  }
  if (plain.fault_runs > 0) return plain;
  return absl::FailedPreconditionError(
      NeverFiredText(fault, "there was no checked call that it could act on"));
}

absl::StatusOr<RunResult> ReplayFault(const PlannedFault& fault,
                                      const FaultSite& site, RunVariation run) {
  const std::string which = FaultText(FaultAt(site, fault));
  if (Covers(fault, site)) {
    LOCKSTEP_ASSIGN_OR_RETURN(RunResult result, run({.fault_site = site}));
    const bool fired = FiredAtItsSite(fault, result);
    if (fired) result.notes = {"replayed: " + which};
    if (!fired)
      result.verdict.unmet_plans.push_back(
          NeverFiredText(fault, "the test ended before that"));
    if (fired || !result.Passed()) return result;
  }
  return SeedDoesNotFit(absl::StrCat("the seed says to ", which,
                                     ", and this test never comes to that"));
}

}  // namespace lockstep::internal::inline supervisor
