#include "lockstep/expect/replicated.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ATen/ATen.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/parallel/internal/tensor_conversions.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr size_t kMaxShown = 8;
constexpr size_t kMaxValueBytes = 200;

const char* CallOf(Relation relation) {
  return relation == Relation::kReplicated ? "EXPECT_REPLICATED()"
                                           : "EXPECT_DISTINCT()";
}

// One line of a rank's Summary(), which describes one leaf.
struct Line {
  std::string_view path;
  std::string_view shown;   // The text, or a tensor's type.
  std::string_view digest;  // Empty unless it is a tensor.

  bool operator==(const Line&) const = default;
};

// What one rank has sent about its value. The views point into the message.
struct RankSummary {
  int rank;
  std::string_view expression;
  std::string_view defect;  // From DefectOf().
  std::string_view text;
  std::vector<Line> lines;

  Line LineAt(size_t index) const {
    return index < lines.size() ? lines[index] : Line{.shown = "nothing"};
  }
};

RankSummary Parse(int rank, std::string_view text) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('\n', 2));
  RankSummary summary = {rank, parts.at(0), parts.at(1), parts.at(2)};
  for (const std::string_view line :
       absl::StrSplit(summary.text, '\n', absl::SkipEmpty())) {
    std::vector<std::string_view> words = absl::StrSplit(line, '\t');
    words.resize(3);
    summary.lines.push_back({words[0], words[1], words[2]});
  }
  return summary;
}

// Ranks that agree with each other.
struct AgreeingRanks {
  size_t first;  // The index of the lowest one's RankSummary.
  std::vector<int> ranks;
};

// Groups the ranks whose summaries have an equal `key`, largest group first.
template <typename Key>
std::vector<AgreeingRanks> GroupRanksBy(
    const std::vector<RankSummary>& summaries, Key key) {
  std::vector<AgreeingRanks> rank_sets;
  for (size_t i = 0; i < summaries.size(); ++i) {
    auto agreeing = std::ranges::find(
        rank_sets, key(summaries[i]),
        [&](const AgreeingRanks& each) { return key(summaries[each.first]); });
    if (agreeing == rank_sets.end()) agreeing = rank_sets.insert(agreeing, {i});
    agreeing->ranks.push_back(summaries[i].rank);
  }
  std::ranges::stable_sort(
      rank_sets, std::greater(),
      [](const AgreeingRanks& agreeing) { return agreeing.ranks.size(); });
  return rank_sets;
}

std::string NameDifferingRanks(const std::vector<AgreeingRanks>& rank_sets) {
  std::vector<int> others;
  for (size_t i = 1; i < rank_sets.size(); ++i)
    others.insert(others.end(), rank_sets[i].ranks.begin(),
                  rank_sets[i].ranks.end());
  if (rank_sets.size() > 2 && rank_sets[0].ranks.size() == 1) {
    others.push_back(rank_sets[0].ranks[0]);
    return "on each of " + NameRanks(others);
  }
  return absl::StrCat("between ", NameRanks(rank_sets[0].ranks), " and ",
                      NameRanks(others));
}

std::string Table(const std::vector<AgreeingRanks>& rank_sets,
                  const std::function<std::string(size_t sender)>& value) {
  std::string text;
  for (size_t i = 0; i < std::min(rank_sets.size(), kMaxShown); ++i) {
    absl::StrAppend(&text, "  ", NameRanks(rank_sets[i].ranks), ": ",
                    CutMiddle(value(rank_sets[i].first), kMaxValueBytes), "\n");
  }
  if (rank_sets.size() > kMaxShown)
    absl::StrAppend(&text, "  and ", rank_sets.size() - kMaxShown, " more\n");
  return text;
}

struct Difference {
  size_t index;  // The index of the leaf that differs.
  double largest;
  std::vector<AgreeingRanks> rank_sets;
  std::string details;
};

// For each element, how far apart `a` and `b` are. A NaN is infinitely far from
// any number.
at::Tensor Distance(const at::Tensor& a, const at::Tensor& b) {
  return (Widen(a) - Widen(b))
      .abs()
      .nan_to_num(0, INFINITY)
      .masked_fill(Widen(a).isnan().ne(Widen(b).isnan()), INFINITY);
}

// Exchanges the elements of a leaf whose digests differ, and finds the largest
// difference. All `ranks` must call it, with tensors of one shape and dtype.
Difference CompareElements(size_t index, const at::Tensor& tensor,
                           const std::vector<AgreeingRanks>& rank_sets,
                           const std::vector<int>& ranks) {
  const at::Tensor own = PlainElements(tensor);
  const int rank = AssignmentFor("").rank;
  const bool sends = std::ranges::any_of(
      rank_sets,
      [&](const AgreeingRanks& agreeing) { return agreeing.ranks[0] == rank; });
  std::vector<std::string> all =
      Exchange(CallOf(Relation::kReplicated), ranks, sends ? BytesOf(own) : "");
  const auto values = [&](size_t sender) {
    return at::from_blob(all[sender].data(), own.sizes(), own.options());
  };
  const auto bytes = [&](size_t sender) {
    return values(sender).view(at::kByte).view({own.numel(), -1});
  };

  const at::Tensor differs = at::zeros(own.sizes(), at::kBool);
  at::Tensor distance = at::zeros(own.sizes(), at::kDouble);
  for (const AgreeingRanks& agreeing : rank_sets) {
    differs.logical_or_(
        bytes(agreeing.first).ne(bytes(rank_sets[0].first)).any(1));
    distance = distance.maximum(
        Distance(values(agreeing.first), values(rank_sets[0].first)));
  }
  const double largest = distance.max().item<double>();
  const int64_t shown =
      distance.masked_fill(differs.logical_not(), -1).argmax().item<int64_t>();
  const auto element = [&](size_t sender) {
    const std::string text = ElementText(values(sender)[shown]);
    return text.ends_with("nan")
               ? text + ", " +
                     BytesText(bytes(sender)[shown].const_data_ptr(),
                               own.element_size())
               : text;
  };
  return {index, largest, rank_sets,
          absl::StrCat(differs.sum().item<int64_t>(), " of the ", own.numel(),
                       " elements of ", TypeText(tensor), " differ",
                       largest > 0 ? absl::StrCat(", by at most ", largest,
                                                  ". The largest difference")
                                   : ". The first",
                       " is at ", IndexText(shown, tensor.sizes()), ":\n",
                       Table(rank_sets, element))};
}

std::string ExplainTexts(const std::vector<RankSummary>& summaries,
                         const std::vector<AgreeingRanks>& rank_sets,
                         size_t index) {
  const Line first = summaries[rank_sets[0].first].LineAt(index);
  const Line second = summaries[rank_sets[1].first].LineAt(index);
  std::string text = Table(rank_sets, [&](size_t sender) {
    const Line line = summaries[sender].LineAt(index);
    return first.path == second.path || line.path.empty()
               ? std::string(line.shown)
               : absl::StrCat(summaries[0].expression, line.path, ", ",
                              line.shown);
  });
  if (first.shown.size() > kMaxValueBytes) {
    absl::StrAppend(&text, "They part after ",
                    std::ranges::mismatch(first.shown, second.shown).in1 -
                        first.shown.begin(),
                    " characters.\n");
  }
  return text;
}

// Describes each differing leaf, largest difference first. A plain value, a
// shape or a dtype that differs counts as larger than any difference between
// elements. All `ranks` must call it.
std::vector<Difference> MeasureDifferences(
    const std::vector<size_t>& differing,
    const std::vector<RankSummary>& summaries, const Leaves& own,
    const std::vector<int>& ranks) {
  std::vector<Difference> of_texts;
  std::vector<Difference> of_elements;
  for (const size_t index : differing) {
    const auto types = GroupRanksBy(summaries, [&](const RankSummary& summary) {
      const Line each = summary.LineAt(index);
      return std::tuple(each.path, each.shown, each.digest.empty());
    });
    if (types.size() > 1) {
      of_texts.push_back(
          {index, INFINITY, types, ExplainTexts(summaries, types, index)});
      continue;
    }
    const auto rank_sets = GroupRanksBy(
        summaries,
        [&](const RankSummary& summary) { return summary.LineAt(index); });
    of_elements.push_back(
        CompareElements(index, own[index].tensor, rank_sets, ranks));
  }
  std::ranges::stable_sort(of_elements, std::greater(), &Difference::largest);
  std::ranges::move(of_elements, std::back_inserter(of_texts));
  return of_texts;
}

// Fails if the ranks' values differ. All `ranks` must call it.
std::optional<Finding> FindDrift(const std::vector<RankSummary>& summaries,
                                 const Leaves& own,
                                 const std::vector<int>& ranks) {
  size_t count = 0;
  for (const RankSummary& summary : summaries)
    count = std::max(count, summary.lines.size());
  std::vector<size_t> differing;
  bool same_paths = true;
  for (size_t i = 0; i < count; ++i) {
    const Line line = summaries[0].LineAt(i);
    if (std::ranges::any_of(summaries, [&](const RankSummary& summary) {
          return summary.LineAt(i) != line;
        }))
      differing.push_back(i);
    for (const RankSummary& summary : summaries)
      same_paths = same_paths && summary.LineAt(i).path == line.path;
  }
  if (differing.empty()) return std::nullopt;

  const std::vector<Difference> differences =
      MeasureDifferences(differing, summaries, own, ranks);
  const RankSummary& longest = *std::ranges::max_element(
      summaries, {},
      [](const RankSummary& summary) { return summary.lines.size(); });
  const auto name = [&](size_t i) {
    return absl::StrCat(summaries[0].expression, longest.lines[i].path);
  };
  const Difference& worst = differences[0];
  Finding finding = {
      .kind = Kind::kReplicaDrift,
      .sentence = absl::StrCat(name(worst.index), " differs ",
                               NameDifferingRanks(worst.rank_sets)),
      .details = worst.details};
  if (same_paths && count > 1) {
    std::vector<std::string> names;
    for (size_t i = 1; i < differing.size() && i <= kMaxShown; ++i)
      names.push_back(name(differences[i].index));
    if (differing.size() > kMaxShown + 1) names.emplace_back("...");
    absl::StrAppend(&finding.details, differing.size(), " of its ", count,
                    " parts differ", names.empty() ? "" : ", also ",
                    absl::StrJoin(names, ", "), "\n");
  }
  return finding;
}

std::optional<Finding> FindEqualRanks(
    const std::vector<RankSummary>& summaries) {
  std::vector<std::string> equal;
  for (const AgreeingRanks& agreeing :
       GroupRanksBy(summaries, std::mem_fn(&RankSummary::text))) {
    if (agreeing.ranks.size() > 1 && equal.size() < kMaxShown)
      equal.push_back(NameRanks(agreeing.ranks));
  }
  if (equal.empty()) return std::nullopt;
  return Finding{
      Kind::kAssertion,
      absl::StrCat(summaries[0].expression,
                   " must differ between ranks, and is the same on ",
                   absl::StrJoin(equal, ", and on ")),
      "If it is random, the ranks have the same seed, from manual_seed() or "
      "SameSeed(). Add the rank to it."};
}

constexpr std::string_view kNoTensors = "no tensors";

// What keeps this rank's value from being compared: kNoTensors, or the path of
// a parameter that is cut into shards. Empty if nothing does.
std::string DefectOf(const Leaves& leaves) {
  const auto shard = std::ranges::find(leaves, Leaf::kShard, &Leaf::role);
  if (shard != leaves.end()) return shard->path;
  return std::string(LacksItsTensors(leaves) ? kNoTensors : "");
}

std::optional<Finding> FindNothingToCompare(
    const std::vector<RankSummary>& summaries) {
  const std::string_view name = summaries[0].expression;
  for (const RankSummary& summary : summaries) {
    if (summary.defect.empty() || summary.defect == kNoTensors) continue;
    return Finding{
        Kind::kError,
        absl::StrCat(name, " has nothing to compare for ", name, summary.defect,
                     ", which is cut into shards"),
        "Make the check within a SummonFullParams, or give it only what is "
        "replicated, such as named_buffers()."};
  }
  if (std::ranges::any_of(summaries, &std::string_view::empty,
                          &RankSummary::defect))
    return std::nullopt;
  return Finding{Kind::kError, absl::StrCat(name, " has nothing to compare"),
                 "No rank has a defined tensor in it. A gradient is undefined "
                 "before backward() and after zero_grad()."};
}

}  // namespace

std::vector<int> RanksFor(Relation relation, const Among& among) {
  AssignmentFor(CallOf(relation));
  return among.internal_ranks();
}

CheckResult CompareLeaves(Relation relation, std::string_view expression,
                          const Leaves& leaves, const std::vector<int>& ranks) {
  const std::vector<std::string> texts = Exchange(
      CallOf(relation), ranks,
      absl::StrCat(expression, "\n", DefectOf(leaves), "\n", Summary(leaves)));
  std::vector<RankSummary> summaries(texts.size());
  for (size_t i = 0; i < texts.size(); ++i)
    summaries[i] = Parse(ranks[i], texts[i]);
  if (std::optional<Finding> error = FindNothingToCompare(summaries))
    return error;
  std::optional<Finding> finding = relation == Relation::kReplicated
                                       ? FindDrift(summaries, leaves, ranks)
                                       : FindEqualRanks(summaries);
  if (!finding) return std::nullopt;
  if (const auto calls =
          GroupRanksBy(summaries, std::mem_fn(&RankSummary::expression));
      calls.size() > 1) {
    absl::StrAppend(&finding->details,
                    finding->details.ends_with('\n') ? "" : "\n",
                    "The ranks are at different checks:\n",
                    Table(calls, [&](size_t sender) {
                      return std::string(summaries[sender].expression);
                    }));
  }
  return finding;
}

}  // namespace lockstep::internal::inline expect
