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
#include "lockstep/harness/kind.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/process/text.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxShown = 8;
constexpr size_t kMaxValueBytes = 200;

const char* CallOf(Wanted wanted) {
  return wanted == Wanted::kReplicated ? "EXPECT_REPLICATED()"
                                       : "EXPECT_DISTINCT()";
}

// A leaf, as its rank has summed it up.
struct Line {
  std::string_view path;
  std::string_view shown;   // The text, or a tensor's type.
  std::string_view digest;  // Empty unless it is a tensor.

  bool operator==(const Line&) const = default;
};

struct Offer {
  int rank;
  std::string_view expression;
  std::string_view defect;  // From DefectOf().
  std::string_view summary;
  std::vector<Line> lines;

  Line LineAt(size_t index) const {
    return index < lines.size() ? lines[index] : Line{.shown = "nothing"};
  }
};

Offer Parse(int rank, std::string_view text) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('\n', 2));
  Offer offer = {rank, parts.at(0), parts.at(1), parts.at(2)};
  for (const std::string_view line :
       absl::StrSplit(offer.summary, '\n', absl::SkipEmpty())) {
    std::vector<std::string_view> words = absl::StrSplit(line, '\t');
    words.resize(3);
    offer.lines.push_back({words[0], words[1], words[2]});
  }
  return offer;
}

// Ranks that agree with each other.
struct Camp {
  size_t first;  // Among the offers.
  std::vector<int> ranks;
};

// The largest first.
template <typename Key>
std::vector<Camp> CampsBy(const std::vector<Offer>& offers, Key key) {
  std::vector<Camp> camps;
  for (size_t i = 0; i < offers.size(); ++i) {
    auto camp = std::ranges::find(camps, key(offers[i]), [&](const Camp& each) {
      return key(offers[each.first]);
    });
    if (camp == camps.end()) camp = camps.insert(camp, {i});
    camp->ranks.push_back(offers[i].rank);
  }
  std::ranges::stable_sort(camps, std::greater(),
                           [](const Camp& camp) { return camp.ranks.size(); });
  return camps;
}

std::string Between(const std::vector<Camp>& camps) {
  std::vector<int> others;
  for (size_t i = 1; i < camps.size(); ++i)
    others.insert(others.end(), camps[i].ranks.begin(), camps[i].ranks.end());
  if (camps.size() > 2 && camps[0].ranks.size() == 1) {
    others.push_back(camps[0].ranks[0]);
    return "on each of " + NameRanks(others);
  }
  return absl::StrCat("between ", NameRanks(camps[0].ranks), " and ",
                      NameRanks(others));
}

std::string Table(const std::vector<Camp>& camps,
                  const std::function<std::string(size_t offer)>& value) {
  std::string text;
  for (size_t i = 0; i < std::min(camps.size(), kMaxShown); ++i) {
    absl::StrAppend(&text, "  ", NameRanks(camps[i].ranks), ": ",
                    CutMiddle(value(camps[i].first), kMaxValueBytes), "\n");
  }
  if (camps.size() > kMaxShown)
    absl::StrAppend(&text, "  and ", camps.size() - kMaxShown, " more\n");
  return text;
}

struct Difference {
  size_t index;  // Of the leaf.
  double largest;
  std::vector<Camp> camps;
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

// Collective. Each rank has a `tensor` of one type.
Difference CompareElements(size_t index, const at::Tensor& tensor,
                           const std::vector<Camp>& camps,
                           const std::vector<int>& ranks) {
  const at::Tensor own = PlainElements(tensor);
  const int rank = AssignmentFor("").rank;
  const bool speaks = std::ranges::any_of(
      camps, [&](const Camp& camp) { return camp.ranks[0] == rank; });
  std::vector<std::string> all =
      Exchange(CallOf(Wanted::kReplicated), ranks, speaks ? BytesOf(own) : "");
  const auto values = [&](size_t offer) {
    return at::from_blob(all[offer].data(), own.sizes(), own.options());
  };
  const auto bytes = [&](size_t offer) {
    return values(offer).view(at::kByte).view({own.numel(), -1});
  };

  const at::Tensor differs = at::zeros(own.sizes(), at::kBool);
  at::Tensor distance = at::zeros(own.sizes(), at::kDouble);
  for (const Camp& camp : camps) {
    differs.logical_or_(bytes(camp.first).ne(bytes(camps[0].first)).any(1));
    distance =
        distance.maximum(Distance(values(camp.first), values(camps[0].first)));
  }
  const double largest = distance.max().item<double>();
  const int64_t shown =
      distance.masked_fill(differs.logical_not(), -1).argmax().item<int64_t>();
  const auto element = [&](size_t offer) {
    const std::string text = ElementText(values(offer)[shown]);
    return text.ends_with("nan")
               ? text + ", " +
                     BytesText(bytes(offer)[shown].const_data_ptr(),
                               own.element_size())
               : text;
  };
  return {index, largest, camps,
          absl::StrCat(differs.sum().item<int64_t>(), " of the ", own.numel(),
                       " elements of ", TypeText(tensor), " differ",
                       largest > 0 ? absl::StrCat(", by at most ", largest,
                                                  ". The largest difference")
                                   : ". The first",
                       " is at ", IndexText(shown, tensor.sizes()), ":\n",
                       Table(camps, element))};
}

std::string ExplainTexts(const std::vector<Offer>& offers,
                         const std::vector<Camp>& camps, size_t index) {
  const Line first = offers[camps[0].first].LineAt(index);
  const Line second = offers[camps[1].first].LineAt(index);
  std::string text = Table(camps, [&](size_t offer) {
    const Line line = offers[offer].LineAt(index);
    return first.path == second.path || line.path.empty()
               ? std::string(line.shown)
               : absl::StrCat(offers[0].expression, line.path, ", ",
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

// Collective. The largest first. A plain value, a shape or a dtype that differs
// counts as larger than any difference between elements.
std::vector<Difference> Measure(const std::vector<size_t>& differing,
                                const std::vector<Offer>& offers,
                                const Leaves& own,
                                const std::vector<int>& ranks) {
  std::vector<Difference> of_texts;
  std::vector<Difference> of_elements;
  for (const size_t index : differing) {
    const auto types = CampsBy(offers, [&](const Offer& offer) {
      const Line each = offer.LineAt(index);
      return std::tuple(each.path, each.shown, each.digest.empty());
    });
    if (types.size() > 1) {
      of_texts.push_back(
          {index, INFINITY, types, ExplainTexts(offers, types, index)});
      continue;
    }
    const auto camps = CampsBy(
        offers, [&](const Offer& offer) { return offer.LineAt(index); });
    of_elements.push_back(
        CompareElements(index, own[index].tensor, camps, ranks));
  }
  std::ranges::stable_sort(of_elements, std::greater(), &Difference::largest);
  std::ranges::move(of_elements, std::back_inserter(of_texts));
  return of_texts;
}

// Collective.
std::optional<Finding> FindDrift(const std::vector<Offer>& offers,
                                 const Leaves& own,
                                 const std::vector<int>& ranks) {
  size_t count = 0;
  for (const Offer& offer : offers) count = std::max(count, offer.lines.size());
  std::vector<size_t> differing;
  bool same_paths = true;
  for (size_t i = 0; i < count; ++i) {
    const Line line = offers[0].LineAt(i);
    if (std::ranges::any_of(offers, [&](const Offer& offer) {
          return offer.LineAt(i) != line;
        }))
      differing.push_back(i);
    for (const Offer& offer : offers)
      same_paths = same_paths && offer.LineAt(i).path == line.path;
  }
  if (differing.empty()) return std::nullopt;

  const std::vector<Difference> differences =
      Measure(differing, offers, own, ranks);
  const Offer& longest = *std::ranges::max_element(
      offers, {}, [](const Offer& offer) { return offer.lines.size(); });
  const auto name = [&](size_t i) {
    return absl::StrCat(offers[0].expression, longest.lines[i].path);
  };
  const Difference& worst = differences[0];
  Finding finding = {.kind = Kind::kReplicaDrift,
                     .sentence = absl::StrCat(name(worst.index), " differs ",
                                              Between(worst.camps)),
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

std::optional<Finding> FindTwins(const std::vector<Offer>& offers) {
  std::vector<std::string> twins;
  for (const Camp& camp : CampsBy(offers, std::mem_fn(&Offer::summary))) {
    if (camp.ranks.size() > 1 && twins.size() < kMaxShown)
      twins.push_back(NameRanks(camp.ranks));
  }
  if (twins.empty()) return std::nullopt;
  return Finding{
      Kind::kAssertion,
      absl::StrCat(offers[0].expression,
                   " must differ between ranks, and is the same on ",
                   absl::StrJoin(twins, ", and on ")),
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

std::optional<Finding> FindNothingToCompare(const std::vector<Offer>& offers) {
  const std::string_view name = offers[0].expression;
  for (const Offer& offer : offers) {
    if (offer.defect.empty() || offer.defect == kNoTensors) continue;
    return Finding{
        Kind::kError,
        absl::StrCat(name, " has nothing to compare for ", name, offer.defect,
                     ", which is cut into shards"),
        "Make the check within a SummonFullParams, or give it only what is "
        "replicated, such as named_buffers()."};
  }
  if (std::ranges::any_of(offers, &std::string_view::empty, &Offer::defect))
    return std::nullopt;
  return Finding{Kind::kError, absl::StrCat(name, " has nothing to compare"),
                 "No rank has a defined tensor in it. A gradient is undefined "
                 "before backward() and after zero_grad()."};
}

}  // namespace

std::vector<int> RanksFor(Wanted wanted, const Among& among) {
  AssignmentFor(CallOf(wanted));
  return among.internal_ranks();
}

CheckResult CompareLeaves(Wanted wanted, std::string_view expression,
                          const Leaves& leaves, const std::vector<int>& ranks) {
  const std::vector<std::string> texts = Exchange(
      CallOf(wanted), ranks,
      absl::StrCat(expression, "\n", DefectOf(leaves), "\n", Summary(leaves)));
  std::vector<Offer> offers(texts.size());
  for (size_t i = 0; i < texts.size(); ++i)
    offers[i] = Parse(ranks[i], texts[i]);
  if (const std::optional<Finding> error = FindNothingToCompare(offers))
    return ToMessage(*error);
  std::optional<Finding> finding = wanted == Wanted::kReplicated
                                       ? FindDrift(offers, leaves, ranks)
                                       : FindTwins(offers);
  if (!finding) return std::nullopt;
  if (const auto calls = CampsBy(offers, std::mem_fn(&Offer::expression));
      calls.size() > 1) {
    absl::StrAppend(
        &finding->details, finding->details.ends_with('\n') ? "" : "\n",
        "The ranks are at different checks:\n", Table(calls, [&](size_t offer) {
          return std::string(offers[offer].expression);
        }));
  }
  return ToMessage(*finding);
}

}  // namespace lockstep::internal
