#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::inline verdict {
namespace {

constexpr size_t kMaxHoldsInWords = 3;

std::string CountText(int64_t count, const std::vector<std::string>& names) {
  if (names.empty()) return absl::StrCat(count);
  return absl::StrCat(count, ", named \"", absl::StrJoin(names, "\", \""), "\"",
                      names.size() == EventCounts::kMaxNames ? ", ..." : "");
}

std::string WhyNotFired(const PlannedFault& fault, const RankRecord& rank) {
  if (rank.IsAbsent()) return "the rank was gone before that";
  if (!rank.HasFinished()) return "the rank did not get there";
  const EventCounts& event_counts = rank.event_counts;
  const std::string had =
      fault.moment.place == MomentKind::kPoint
          ? "points passed: " +
                CountText(event_counts.points, event_counts.point_names)
          : "checked calls: " +
                CountText(event_counts.calls, event_counts.call_names);
  return absl::StrCat(
      "the rank finished without ",
      fault.ActsOnACall() ? "such a call" : "getting there", " (", had, ")",
      fault.action == PlannedFault::kCorrupt
          ? "; a call without data, such as a barrier, cannot be corrupted"
          : "");
}

}  // namespace

std::string InjectionText(const FiredInjection& injection,
                          const InjectionPlan& injection_plan) {
  const InjectionRequest& request = injection.request;
  const std::string name =
      request.name.empty() ? "" : absl::StrCat(" (", request.name, ")");
  if (request.is_hold) {
    const Hold& hold = injection_plan.holds[request.index];
    return absl::StrCat("rank ", hold.rank, " is late ",
                        MomentText({hold.place, hold.number}), name);
  }
  const PlannedFault& fault = injection_plan.faults[request.index];
  return FaultText(fault) + (request.name == fault.moment.name ? "" : name);
}

std::vector<std::string> InjectedFaults(const TestRecord& record) {
  std::vector<std::string> texts;
  for (const FiredInjection& injection : record.injections) {
    if (!injection.request.is_hold)
      texts.push_back("injected: " +
                      InjectionText(injection, record.injection_plan));
  }
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.absence != Absence::kDied || !rank.end) continue;
    texts.push_back(absl::StrCat("as expected: rank ", i, " ",
                                 rank.end->status.ToString()));
  }
  return texts;
}

std::string NeverFiredText(const PlannedFault& fault, std::string_view reason) {
  return absl::StrCat("a planned fault never fired: ", FaultText(fault), "; ",
                      reason);
}

std::vector<std::string> UnmetPlans(const TestRecord& record) {
  std::vector<std::string> sentences;
  for (int i = 0; i < std::ssize(record.injection_plan.faults); ++i) {
    const PlannedFault& fault = record.injection_plan.faults[i];
    if (fault.optional || record.HasFired(i)) continue;
    sentences.push_back(
        NeverFiredText(fault, WhyNotFired(fault, record.ranks[fault.rank])));
  }
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    if (record.ranks[i].expects_death && !record.ranks[i].IsAbsent()) {
      sentences.push_back(absl::StrCat(
          "rank ", i, " was expected to die before its verdict, and did not"));
    }
  }
  if (!record.ranks.empty() && !record.injection_plan.has_next_phase &&
      std::ranges::all_of(record.ranks, [](const RankRecord& rank) {
        return rank.IsAbsent() && rank.absence != Absence::kDied;
      })) {
    sentences.emplace_back(
        "faults ended every rank, so none was left to give a verdict");
  }
  return sentences;
}

std::string HoldsText(const std::vector<const TestRecord*>& phases) {
  std::vector<std::string> texts;
  for (const TestRecord* record : phases) {
    for (const FiredInjection& injection : record->injections) {
      if (!injection.request.is_hold) continue;
      std::string text = InjectionText(injection, record->injection_plan);
      if (std::ranges::count(texts, text) == 0)
        texts.push_back(std::move(text));
    }
  }
  if (texts.size() > kMaxHoldsInWords) {
    const size_t more = texts.size() - kMaxHoldsInWords;
    texts.resize(kMaxHoldsInWords);
    texts.push_back(absl::StrCat(more, " more"));
  }
  return absl::StrJoin(texts, " and ");
}

size_t HoldsReached(const std::vector<const TestRecord*>& phases) {
  std::set<int> reached;
  for (const TestRecord* record : phases) {
    for (const FiredInjection& injection : record->injections) {
      if (injection.request.is_hold) reached.insert(injection.request.index);
    }
  }
  return reached.size();
}

}  // namespace lockstep::internal::inline verdict
