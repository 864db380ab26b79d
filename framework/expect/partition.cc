#include "lockstep/expect/partition.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr std::string_view kPartitionCall = "EXPECT_PARTITION()";
constexpr size_t kMaxRunsShown = 10;

struct HeldIndices {
  int64_t n = 0;
  std::vector<int64_t> indices;
};

// Ascending indices, kept as runs of consecutive ones that the same ranks hold.
class IndexRuns {
 public:
  // `holders` has a rank once for each of its copies.
  void Add(int64_t first, int64_t last, const std::vector<int>& holders = {}) {
    count_ += last - first + 1;
    if (!runs_.empty() && runs_.back().last == first - 1 &&
        runs_.back().holders == holders) {
      runs_.back().last = last;
    } else {
      runs_.push_back({first, last, holders});
    }
  }

  // Adds a phrase such as "2 missing" to `summary`, and a line to `details`.
  void Describe(std::string_view what, std::vector<std::string>& summary,
                std::string& details) const {
    if (runs_.empty()) return;
    summary.push_back(
        absl::StrCat(count_, count_ == 1 ? " is " : " are ", what));
    std::vector<std::string> texts;
    for (size_t i = 0; i < std::min(runs_.size(), kMaxRunsShown); ++i)
      texts.push_back(runs_[i].Text());
    if (runs_.size() > kMaxRunsShown) texts.emplace_back("...");
    absl::StrAppend(&details, what, ": ", absl::StrJoin(texts, "; "), "\n");
  }

 private:
  struct Run {
    std::string Text() const {
      const bool repeats = std::ranges::adjacent_find(holders) != holders.end();
      return absl::StrCat(
          first, last > first ? absl::StrCat(" to ", last) : "",
          repeats ? absl::StrCat(" (", holders.size(), " times)") : "",
          holders.empty() ? "" : " on " + NameRanks(holders));
    }

    int64_t first;
    int64_t last;
    std::vector<int> holders;
  };

  std::vector<Run> runs_;
  int64_t count_ = 0;
};

CheckResult FindUnusableSize(const std::vector<HeldIndices>& held,
                             const std::vector<int>& ranks) {
  std::map<std::string, std::vector<int>> ranks_by_size;
  for (size_t i = 0; i < held.size(); ++i)
    ranks_by_size[absl::StrCat(held[i].n)].push_back(ranks[i]);
  if (ranks_by_size.size() == 1 && held[0].n >= 0) return std::nullopt;
  return Finding{Kind::kError,
                 absl::StrCat(kPartitionCall, " was called by ",
                              NameRanksByKey(ranks_by_size, "with n =")),
                 "n is the number of items of all ranks together, so it must "
                 "be the same on all, and not negative."};
}

}  // namespace

CheckResult CheckPartition(const std::vector<int64_t>& own_indices, int64_t n,
                           const Among& among) {
  AssignmentFor(kPartitionCall);
  const std::vector<int> ranks = among.internal_ranks();
  if (ranks.empty()) return std::nullopt;
  std::vector<HeldIndices> held;
  for (const std::string& bytes :
       Exchange(kPartitionCall, ranks, ToBytes(HeldIndices{n, own_indices})))
    held.push_back(FromBytes<HeldIndices>(bytes).value());
  if (CheckResult error = FindUnusableSize(held, ranks)) return error;

  std::vector<std::pair<int64_t, int>> all;  // Each index with its rank.
  std::map<std::string, std::vector<int>> ranks_by_count;
  for (size_t i = 0; i < held.size(); ++i) {
    for (const int64_t index : held[i].indices)
      all.emplace_back(index, ranks[i]);
    ranks_by_count[absl::StrCat(held[i].indices.size())].push_back(ranks[i]);
  }
  std::ranges::sort(all);
  IndexRuns missing;
  IndexRuns doubled;
  IndexRuns outside;
  int64_t next = 0;  // The lowest index that may yet be found.
  std::vector<int> holders;
  for (size_t i = 0; i < all.size();) {
    const int64_t index = all[i].first;
    for (holders.clear(); i < all.size() && all[i].first == index; ++i)
      holders.push_back(all[i].second);
    if (index < 0 || index >= n) {
      outside.Add(index, index, holders);
      continue;
    }
    if (index > next) missing.Add(next, index - 1);
    if (holders.size() > 1) doubled.Add(index, index, holders);
    next = index + 1;
  }
  if (next < n) missing.Add(next, n - 1);

  std::vector<std::string> summary;
  std::string details;
  missing.Describe("missing", summary, details);
  doubled.Describe("doubled", summary, details);
  outside.Describe("out of range", summary, details);
  if (summary.empty()) return std::nullopt;
  return Finding{
      Kind::kAssertion,
      absl::StrCat("the ranks do not hold each of ", n,
                   " indices exactly once: ", absl::StrJoin(summary, ", and ")),
      absl::StrCat(details,
                   "indices held: ", NameRanksByKey(ranks_by_count, "with"))};
}

}  // namespace lockstep::internal::inline expect
