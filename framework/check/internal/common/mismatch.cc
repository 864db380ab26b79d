#include "lockstep/check/internal/common/mismatch.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline check {
namespace {

constexpr size_t kMaxNameBytes = 100;

std::string GroupText(const GroupState& group) {
  return absl::StrCat(
      "group \"", CutMiddle(group.name, kMaxNameBytes), "\"",
      group.name == "world" ? "" : " of " + NameRanks(group.ranks));
}

std::string NumberText(const Call& collective) {
  return absl::StrCat(collective.number < 0 ? "replayed call " : "call ",
                      std::abs(collective.number));
}

std::string ReorderingNote(const Call& call) {
  return absl::StrCat(
      "on rank ", call.rank,
      call.reordering == Reordering::kByThreads
          ? ", several threads make calls in no fixed order. Make these calls "
            "from one thread, or give each "
            "thread a group of its own"
          : ", this call has gone ahead of a callback that was blocked. On "
            "NCCL the callback would have run first, so the mismatch may come "
            "from nccl_on_cpu");
}

// `otherwise` is the row of a member that has not made the call.
std::vector<Row> RowsOfCollective(const CallTableSnapshot& snapshot,
                                  uint64_t group, int64_t number,
                                  const std::string& otherwise) {
  std::vector<Row> rows;
  std::set<int> missing = snapshot.groups.at(group).joined;
  for (const Call& call : snapshot.open) {
    if (call.group != group || call.number != number) continue;
    rows.push_back(RowOf(call, snapshot));
    missing.erase(call.rank);
  }
  for (const int rank : missing) {
    rows.push_back({.rank = rank, .action = otherwise});
  }
  return rows;
}

// The calls that may stay unanswered because a rank gave up on them. They
// include a send whose receive was given up, and the reverse.
class GivenUp {
 public:
  explicit GivenUp(const CallTableSnapshot& snapshot) {
    for (const Call& call : snapshot.given_up) keys_.insert(KeyOf(call));
  }

  bool Covers(const Call& call) const {
    Key any_sender = KeyOf(call);
    std::get<kSender>(any_sender) = kAnyRank;
    return keys_.contains(KeyOf(call)) || keys_.contains(any_sender);
  }

 private:
  // The group, the number, the tag, the sender and the receiver.
  using Key = std::tuple<uint64_t, int64_t, int, int, int>;
  static constexpr size_t kSender = 3;

  static Key KeyOf(const Call& call) {
    const bool receives = call.side == Side::kReceive;
    return {call.group, call.number, call.tag, receives ? call.peer : call.rank,
            receives ? call.rank : call.peer};
  }

  std::set<Key> keys_;
};

bool ShouldHaveBeenAnswered(const Call& call, const GroupState& group) {
  return !group.aborted && group.joined.size() == group.ranks.size() &&
         !Has(call.allowed, Kind::kCollectiveMismatch) &&
         !Has(call.allowed, Kind::kUnwaitedWork);
}

}  // namespace

std::string PlaceOf(const Call& call, const GroupState& group) {
  return absl::StrCat(call.number != 0 ? NumberText(call) + " " : "", "in ",
                      GroupText(group));
}

std::string PlacedArguments(const Call& call, const GroupState& group) {
  const std::string arguments = ArgumentsText(call);
  return absl::StrCat(arguments, arguments.empty() ? "(" : " (",
                      PlaceOf(call, group), ")");
}

Row RowOf(const Call& call, const CallTableSnapshot& snapshot) {
  return {.rank = call.rank,
          .action = call.signature.op,
          .arguments = ArgumentsText(call),
          .raw_stack = snapshot.StackOf(call),
          .serial = call.serial};
}

std::vector<std::string> AgreedNotes(const GroupState& group) {
  std::vector<std::string> notes;
  for (const Call& call : std::views::reverse(group.agreed)) {
    notes.push_back(absl::StrCat(
        notes.empty() ? "last agreed: " : "     before: ", NumberText(call),
        ", ", CallText(call)));
  }
  return notes;
}

Finding DescribeMismatch(const Call& a, const Call& b,
                         const Disagreement& disagreement,
                         const CallTableSnapshot& snapshot) {
  const GroupState lost{.name = "?"};
  const auto found = snapshot.groups.find(a.group);
  const GroupState& group =
      found == snapshot.groups.end() ? lost : found->second;
  Finding finding{.kind = disagreement.kind,
                  .whole_sentence = true,
                  .rows = {RowOf(a, snapshot), RowOf(b, snapshot)},
                  .notes = AgreedNotes(group),
                  .refusal = true};
  finding.notes.insert(finding.notes.begin(),
                       "they differ in " + disagreement.what);
  if (const Call& moved = a.reordering != Reordering::kNone ? a : b;
      moved.reordering != Reordering::kNone) {
    finding.notes.insert(finding.notes.begin() + 1, ReorderingNote(moved));
  }
  if (a.side == Side::kCollective) {
    finding.sentence = "ranks disagree about " + PlaceOf(a, group);
    finding.group = a.group;
    finding.number = a.number;
  } else {
    const bool sends = a.side == Side::kSend;
    finding.sentence =
        absl::StrCat("a send of rank ", (sends ? a : b).rank,
                     " does not fit its receive on rank ", (sends ? b : a).rank,
                     " ", PlaceOf(a, group));
  }
  return finding;
}

void AddRowsOfAllMembers(const CallTableSnapshot& snapshot, Finding& finding) {
  if (!snapshot.groups.contains(finding.group)) return;
  std::vector<Row> rows = RowsOfCollective(snapshot, finding.group,
                                           finding.number, "had not got there");
  if (rows.size() >= finding.rows.size()) finding.rows = std::move(rows);
}

std::optional<Finding> FindUnanswered(const CallTableSnapshot& snapshot) {
  const Call* first = nullptr;
  const GivenUp given_up(snapshot);
  for (const Call& call : snapshot.open) {
    if (!ShouldHaveBeenAnswered(call, snapshot.groups.at(call.group)) ||
        given_up.Covers(call)) {
      continue;
    }
    if (first == nullptr || (call.group == first->group &&
                             std::abs(call.number) < std::abs(first->number))) {
      first = &call;
    }
  }
  if (first == nullptr) return std::nullopt;

  const GroupState& group = snapshot.groups.at(first->group);
  Finding finding{.kind = Kind::kCollectiveMismatch,
                  .whole_sentence = true,
                  .notes = AgreedNotes(group)};
  if (first->side == Side::kCollective) {
    finding.sentence = "not all ranks made " + PlaceOf(*first, group);
    finding.rows = RowsOfCollective(snapshot, first->group, first->number,
                                    "finished without it");
  } else {
    finding.sentence = absl::StrCat(
        first->side == Side::kSend ? "nobody received what rank "
                                   : "nobody sent what rank ",
        first->rank, first->side == Side::kSend ? " sent " : " asked for ",
        PlaceOf(*first, group));
    finding.rows = {RowOf(*first, snapshot)};
  }
  return finding;
}

std::optional<Finding> FindPartlyChecked(const CallTableSnapshot& snapshot) {
  Finding finding{.whole_sentence = true};
  for (const auto& [id, group] : snapshot.groups) {
    if (group.joined.size() == group.ranks.size() || !group.lost.empty())
      continue;
    for (const int rank : group.joined) {
      finding.rows.push_back(
          {.rank = rank,
           .action = absl::StrCat("Checked(backend, \"",
                                  CutMiddle(group.name, kMaxNameBytes), "\", {",
                                  absl::StrJoin(group.ranks, ", "), "})")});
    }
  }
  if (finding.rows.empty()) return std::nullopt;
  std::ranges::stable_sort(finding.rows, {}, &Row::rank);
  finding.sentence =
      "not all members of a group have checked it alike, so its calls could "
      "not be compared";
  finding.notes = {
      "each member must call lockstep::Checked() with the same name and the "
      "same ranks"};
  return finding;
}

std::vector<Row> LastCalls(const CallTableSnapshot& snapshot) {
  std::vector<Row> rows;
  rows.reserve(snapshot.last.size());
  for (const Call& call : snapshot.last) {
    rows.emplace_back(RowOf(call, snapshot)).arguments =
        PlacedArguments(call, snapshot.groups.at(call.group));
  }
  return rows;
}

}  // namespace lockstep::internal::inline check
