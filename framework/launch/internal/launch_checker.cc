#include "lockstep/launch/internal/launch_checker.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline launch {

LaunchChecker::LaunchChecker(int workers, bool whole_world,
                             absl::Duration timeout)
    : whole_world_(whole_world),
      file_(OrThrow(SharedCallTable::Create())),
      table_(OrThrow(SharedCallTable::Map(file_))),
      nccl_(workers),
      next_look_(whole_world && timeout > kLongestOwnTimeout
                     ? Uptime()
                     : absl::InfiniteDuration()) {}

void LaunchChecker::Add(int rank, Finding finding) {
  findings_.emplace_back(rank, std::move(finding));
}

std::optional<CallTableSnapshot> LaunchChecker::Read(
    const WorkerRecords& workers) const {
  const absl::StatusOr<std::vector<std::string>> bytes =
      table_.ReadConsistent();
  if (!whole_world_ || !bytes.ok()) return std::nullopt;
  return CallTableSnapshot::Parse(*bytes, static_cast<int>(workers.size()));
}

std::optional<Finding> LaunchChecker::FindNcclHang(
    const WorkerRecords& workers, const CallTableSnapshot& calls,
    bool at_once) {
  std::vector<bool> finished;
  for (const WorkerRecord& worker : workers) {
    // The workers that wait for one that has failed are a consequence.
    if (worker.Failed()) return std::nullopt;
    finished.push_back(worker.returned.has_value());
  }
  return nccl_.Look([&] { return calls; }, finished,
                    [&](int i) { return ThreadsOf(workers[i].pid); },
                    at_once ? absl::ZeroDuration() : NcclWatch::kSettlingTime);
}

std::optional<LaunchError> LaunchChecker::Look(const WorkerRecords& workers) {
  const absl::Duration start = Uptime();
  if (start < next_look_) return std::nullopt;
  std::optional<Finding> finding;
  if (const std::optional<CallTableSnapshot> calls = Read(workers)) {
    // A worker that has returned soon exits, which ends the waits for it.
    std::vector<WatchedRank> ranks(workers.size());
    for (size_t i = 0; i < workers.size(); ++i)
      ranks[i].state.may_act = workers[i].returned.has_value();
    std::vector<int> stuck = watch_.Look(*calls, std::move(ranks), [&](int i) {
      return ThreadsOf(workers[i].pid);
    });
    // Workers that wait for no peer may be waiting for their parent to end
    // them.
    if (std::ranges::find_first_of(stuck, calls->waits, {}, {}, &Wait::rank) ==
        stuck.end())
      stuck.clear();
    finding = FindNcclHang(workers, *calls, /*at_once=*/!stuck.empty());
    if (!finding && !stuck.empty())
      finding = DescribeDeadlock(*calls, std::vector<RankState>(workers.size()),
                                 stuck);
  }
  next_look_ = Uptime() + StuckWatch::PauseAfter(Uptime() - start);
  if (!finding) return std::nullopt;
  const int rank = finding->rows.empty() ? 0 : finding->rows[0].rank;
  Add(rank, *finding);
  found_deadlock_ = true;
  return LaunchError(
      rank, LaunchError::Cause::kTimeout,
      absl::StrCat(kRefusalWords,
                   "to wait longer for a launch: ", finding->sentence));
}

void LaunchChecker::Report(const WorkerRecords& workers) {
  const bool all_returned =
      std::ranges::all_of(workers, [](const WorkerRecord& worker) {
        return worker.returned && !worker.Failed() && !worker.failed_assertion;
      });
  // After a failure, dropped work and broken calls are only its consequences.
  const bool refused = std::ranges::any_of(
      findings_, [](const auto& each) { return each.second.refusal; });
  std::erase_if(findings_, [&](const auto& each) {
    const Finding& finding = each.second;
    return finding.is_secondary || ((refused || !all_returned) &&
                                    (finding.kind == Kind::kUnwaitedWork ||
                                     finding.kind == Kind::kException));
  });
  const std::optional<CallTableSnapshot> calls = Read(workers);
  if (calls && all_returned && findings_.empty()) {
    if (std::optional<Finding> hang =
            FindNcclHang(workers, *calls, /*at_once=*/true))
      Add(0, *std::move(hang));
  }
  if (calls && all_returned && findings_.empty()) {
    for (const auto find : {FindPartlyChecked, FindUnanswered}) {
      if (std::optional<Finding> finding = find(*calls)) {
        finding->whole_sentence = true;
        Add(0, *std::move(finding));
      }
    }
  }

  std::set<std::string> said;
  for (auto& [rank, finding] : std::exchange(findings_, {})) {
    if (!said.insert(finding.sentence).second) continue;
    if (calls) AddRowsOfAllMembers(*calls, finding);
    finding.sentence = absl::StrCat(
        "in a launch, ",
        finding.whole_sentence ? "" : absl::StrCat("rank ", rank, " "),
        finding.sentence);
    linked_test_bridge->Add(finding);
  }
}

}  // namespace lockstep::internal::inline launch
