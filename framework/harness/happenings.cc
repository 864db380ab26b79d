#include "lockstep/harness/happenings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxHoldsInWords = 3;

std::string CountText(int64_t count, const std::vector<std::string>& names) {
  if (names.empty()) return absl::StrCat(count);
  return absl::StrCat(count, ", named \"", absl::StrJoin(names, "\", \""), "\"",
                      names.size() == Tally::kMaxNames ? ", ..." : "");
}

std::string WhyNotFired(const PlannedFault& fault, const RankRecord& rank) {
  if (rank.IsAbsent()) return "the rank was gone before that";
  if (!rank.finished) return "the rank did not get there";
  const Tally& tally = rank.tally;
  const std::string had =
      fault.moment.place == Occasion::kPoint
          ? "points passed: " + CountText(tally.points, tally.point_names)
          : "checked calls: " + CountText(tally.calls, tally.call_names);
  return absl::StrCat(
      "the rank finished without ",
      fault.ActsOnACall() ? "such a call" : "getting there", " (", had, ")",
      fault.action == PlannedFault::kCorrupt
          ? "; a call without data, such as a barrier, cannot be corrupted"
          : "");
}

}  // namespace

std::string HappeningText(const Happening& happening, const Script& script) {
  const Cue& cue = happening.cue;
  const std::string name =
      cue.name.empty() ? "" : absl::StrCat(" (", cue.name, ")");
  if (cue.is_hold) {
    const Hold& hold = script.holds[cue.index];
    return absl::StrCat("rank ", hold.rank, " is late ",
                        MomentText({hold.place, hold.number}), name);
  }
  const PlannedFault& fault = script.faults[cue.index];
  return FaultText(fault) + (cue.name == fault.moment.name ? "" : name);
}

std::vector<std::string> InjectedFaults(const TestRecord& record) {
  std::vector<std::string> texts;
  for (const Happening& happening : record.happenings) {
    if (!happening.cue.is_hold)
      texts.push_back("injected: " + HappeningText(happening, record.script));
  }
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.absence != Absence::kDied || !rank.end) continue;
    texts.push_back(absl::StrCat("as expected: rank ", i, " ",
                                 rank.end->status.ToString()));
  }
  return texts;
}

std::vector<std::string> UnmetPlans(const TestRecord& record) {
  std::vector<std::string> sentences;
  for (int i = 0; i < std::ssize(record.script.faults); ++i) {
    if (std::ranges::any_of(record.happenings, [&](const Happening& each) {
          return !each.cue.is_hold && each.cue.index == i;
        })) {
      continue;
    }
    const PlannedFault& fault = record.script.faults[i];
    sentences.push_back(
        absl::StrCat("a planned fault never fired: ", FaultText(fault), "; ",
                     WhyNotFired(fault, record.ranks[fault.rank])));
  }
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    if (record.ranks[i].mortal && !record.ranks[i].IsAbsent()) {
      sentences.push_back(absl::StrCat(
          "rank ", i, " was expected to die before its verdict, and did not"));
    }
  }
  if (!record.ranks.empty() &&
      std::ranges::all_of(record.ranks, [](const RankRecord& rank) {
        return rank.IsAbsent() && rank.absence != Absence::kDied;
      })) {
    sentences.emplace_back(
        "faults ended every rank, so none was left to give a verdict");
  }
  return sentences;
}

std::string HoldsText(const TestRecord& record) {
  std::vector<std::string> texts;
  for (const Happening& happening : record.happenings) {
    if (happening.cue.is_hold)
      texts.push_back(HappeningText(happening, record.script));
  }
  if (texts.size() > kMaxHoldsInWords) {
    const size_t more = texts.size() - kMaxHoldsInWords;
    texts.resize(kMaxHoldsInWords);
    texts.push_back(absl::StrCat(more, " more"));
  }
  return absl::StrJoin(texts, " and ");
}

}  // namespace lockstep::internal
