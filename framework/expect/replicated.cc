#include "lockstep/expect/replicated.h"

#include <algorithm>
#include <functional>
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
  std::string_view summary;
  std::vector<Line> lines;

  Line LineAt(size_t index) const {
    return index < lines.size() ? lines[index] : Line{.shown = "nothing"};
  }
};

Offer Parse(int rank, std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('\n', 1));
  Offer offer = {rank, parts.first, parts.second};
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

// Collective. Each rank has a `tensor` of one type.
std::string ExplainElements(const at::Tensor& tensor,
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
  double largest = 0;
  for (const Camp& camp : camps) {
    differs.logical_or_(bytes(camp.first).ne(bytes(camps[0].first)).any(1));
    const at::Tensor distance =
        (Widen(values(camp.first)) - Widen(values(camps[0].first))).abs();
    largest = std::max(largest,
                       distance.nan_to_num(0, INFINITY).max().item<double>());
  }
  const int64_t first = differs.to(at::kByte).argmax().item<int64_t>();
  return absl::StrCat(
      differs.sum().item<int64_t>(), " of the ", own.numel(), " elements of ",
      TypeText(tensor), " differ",
      largest > 0 ? absl::StrCat(", by at most ", largest) : "",
      ". The first is at ", IndexText(first, tensor.sizes()), ":\n",
      Table(camps, [&](size_t offer) {
        const std::string text = ElementText(values(offer)[first]);
        return text.ends_with("nan")
                   ? text + ", " +
                         BytesText(bytes(offer)[first].const_data_ptr(),
                                   own.element_size())
                   : text;
      }));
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

  const size_t index = differing[0];
  const auto camps =
      CampsBy(offers, [&](const Offer& offer) { return offer.LineAt(index); });
  const auto types = CampsBy(offers, [&](const Offer& offer) {
    const Line each = offer.LineAt(index);
    return std::tuple(each.path, each.shown, each.digest.empty());
  });
  const Offer& longest = *std::ranges::max_element(
      offers, {}, [](const Offer& offer) { return offer.lines.size(); });
  const auto name = [&](size_t i) {
    return absl::StrCat(offers[0].expression, longest.lines[i].path);
  };
  Finding finding = {
      .kind = Kind::kReplicaDrift,
      .sentence = absl::StrCat(name(index), " differs ",
                               Between(types.size() > 1 ? types : camps)),
      .details = types.size() > 1
                     ? ExplainTexts(offers, types, index)
                     : ExplainElements(own[index].tensor, camps, ranks)};
  if (same_paths && count > 1) {
    std::vector<std::string> names;
    for (size_t i = 1; i < differing.size() && i <= kMaxShown; ++i)
      names.push_back(name(differing[i]));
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
      "If it is random: all ranks start from one seed. Add the rank to it."};
}

}  // namespace

std::vector<int> RanksFor(Wanted wanted, const Among& among) {
  AssignmentFor(CallOf(wanted));
  return among.internal_ranks();
}

CheckResult CompareLeaves(Wanted wanted, std::string_view expression,
                          const Leaves& leaves, const std::vector<int>& ranks) {
  const std::vector<std::string> texts = Exchange(
      CallOf(wanted), ranks, absl::StrCat(expression, "\n", Summary(leaves)));
  std::vector<Offer> offers(texts.size());
  for (size_t i = 0; i < texts.size(); ++i)
    offers[i] = Parse(ranks[i], texts[i]);
  if (std::ranges::all_of(offers, [](const Offer& offer) {
        return offer.lines.empty() ||
               offer.lines == std::vector<Line>{{.shown = kUndefined}};
      })) {
    return ToMessage(
        {Kind::kError,
         absl::StrCat(offers[0].expression, " has nothing to compare"),
         leaves.empty() ? "Parameters that are cut into shards count only "
                          "within a SummonFullParams."
                        : "It is an undefined tensor on all ranks."});
  }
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
