#include "lockstep/groups/internal/regrouping.h"

#include <algorithm>
#include <chrono>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::inline groups {
namespace {

// How long to wait for the other members, on a backend whose merge() does not.
constexpr std::chrono::seconds kMergeWait(30);

std::string MergeKey(int member) {
  return absl::StrCat("lockstep/merged/", member);
}

}  // namespace

void RequireFit(const c10d::Backend& backend, const std::string& name,
                const std::vector<int>& ranks, const Recorder& recorder) {
  const auto require = [&](bool holds, const auto&... problem) {
    if (holds) return;
    throw std::invalid_argument(
        absl::StrCat("lockstep::Checked(\"", name, "\") has the global ranks {",
                     absl::StrJoin(ranks, ", "), "}, but ", problem...));
  };
  require(std::ssize(ranks) == backend.getSize(), "the backend has ",
          backend.getSize(), " members");
  const std::set<int> distinct(ranks.begin(), ranks.end());
  require(distinct.size() == ranks.size() && !ranks.empty() &&
              *distinct.begin() >= 0 &&
              *distinct.rbegin() < recorder.world_size(),
          "they must be different ranks from 0 to ", recorder.world_size() - 1);
  const int member = backend.getRank();
  require(member >= 0 && member < std::ssize(ranks) &&
              ranks[member] == recorder.rank(),
          "rank ", recorder.rank(), " is member ", member, " of the backend");
}

std::vector<int> RequireKnown(std::optional<std::vector<int>> ranks,
                              std::string_view method, Recorder& recorder) {
  if (ranks) return *std::move(ranks);
  const Finding finding{
      .sentence = absl::StrCat("called ", method,
                               "() together with a backend that is not "
                               "checked, so the new group cannot be"),
      .notes = {"each member must call lockstep::Checked() on its backend"},
      .refusal = true};
  recorder.Report(finding);
  throw RefusedCall(absl::StrCat(kRefusalWords, method, "(): rank ",
                                 recorder.rank(), " ", finding.sentence));
}

std::vector<int> RanksAfterShrink(const std::vector<int>& ranks,
                                  const std::vector<int64_t>& excluded) {
  std::vector<int> kept;
  for (int64_t member = 0; member < std::ssize(ranks); ++member) {
    if (std::ranges::count(excluded, member) == 0)
      kept.push_back(ranks[member]);
  }
  return kept;
}

void AnnounceMerge(c10d::Store& store, int member, int rank) {
  store.set(MergeKey(member), absl::StrCat(rank));
  store.wait({MergeKey(member)});  // A TCPStore's set() has no reply.
}

std::optional<std::vector<int>> RanksAfterMerge(c10d::Store& store, int size,
                                                bool all_have_merged) {
  std::vector<int> ranks(size);
  for (int member = 0; member < size; ++member) {
    const std::string key = MergeKey(member);
    try {
      if (!all_have_merged) store.wait({key}, kMergeWait);
    } catch (const c10::Error& /*timeout*/) {
      return std::nullopt;
    }
    if (!store.check({key}) ||
        !absl::SimpleAtoi(store.get_to_str(key), &ranks[member])) {
      return std::nullopt;
    }
  }
  return ranks;
}

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
constexpr std::string_view kRankInHandle = ";lockstep-rank=";

std::string HandleWithRank(const std::string& handle, int rank) {
  return absl::StrCat(handle, kRankInHandle, rank);
}

std::optional<std::vector<int>> TakeRanksFromHandles(
    c10d::ReconfigureOptions& options) {
  constexpr int kUnknown = -1;
  std::vector<std::pair<std::string, int>> members;
  std::visit(
      [&](auto& handles) {
        for (const std::string& handle : std::exchange(handles, {})) {
          const size_t end = handle.rfind(kRankInHandle);
          int rank = kUnknown;
          if (end == std::string::npos ||
              !absl::SimpleAtoi(handle.substr(end + kRankInHandle.size()),
                                &rank)) {
            rank = kUnknown;
          }
          members.emplace_back(handle.substr(0, end), rank);
          handles.insert(handles.end(), members.back().first);
        }
      },
      options.handles);
  // Gloo numbers the members of a set in the order of their handles.
  if (!std::holds_alternative<std::vector<std::string>>(options.handles))
    std::ranges::sort(members);

  std::vector<int> ranks;
  for (const auto& [handle, rank] : members) {
    if (rank == kUnknown) return std::nullopt;
    ranks.push_back(rank);
  }
  return ranks;
}
#endif

}  // namespace lockstep::internal::inline groups
