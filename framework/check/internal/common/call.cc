#include "lockstep/check/internal/common/call.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline check {
namespace {

constexpr size_t kMaxListBytes = 160;

std::string ListText(const std::vector<std::string>& parts) {
  return CutMiddle(absl::StrJoin(parts, ", "), kMaxListBytes);
}

// Counts the tensors in a text such as "float32[2], int64[]".
size_t TensorCount(std::string_view tensors) {
  return std::ranges::count(tensors, '[');
}

std::string Dtypes(std::string_view tensors) {
  std::string dtypes;
  bool in_shape = false;
  for (const char c : tensors) {
    in_shape = c == '[' || (in_shape && c != ']');
    if (!in_shape) dtypes += c;
  }
  return dtypes;
}

std::string TensorDifference(std::string_view a, std::string_view b) {
  if (TensorCount(a) != TensorCount(b)) return "the number of tensors";
  return Dtypes(a) != Dtypes(b) ? "the dtype" : "the shape";
}

std::string_view PartFor(const std::vector<std::string>& parts, size_t member) {
  if (parts.size() == 1) return parts[0];
  return member < parts.size() ? parts[member] : std::string_view();
}

std::string PartDifference(const Call& from, const Call& to) {
  const std::string_view given = PartFor(from.signature.gives, to.member);
  const std::string_view taken = PartFor(to.signature.takes, from.member);
  if (given.empty() || taken.empty() || given == taken) return "";
  std::string text =
      absl::StrCat("what rank ", from.rank, " gives to rank ", to.rank,
                   ": it is ", given, ", and ", taken, " is expected");
  if (!from.signature.input_splits.empty()) {
    absl::StrAppend(&text, "\nthe input splits of rank ", from.rank, " are ",
                    CutMiddle(from.signature.input_splits, kMaxListBytes),
                    ", and the output splits of rank ", to.rank, " are ",
                    CutMiddle(to.signature.output_splits, kMaxListBytes));
  }
  return text;
}

// Names the first difference between two calls, or returns "" if they agree.
std::string Difference(const Call& first, const Call& second) {
  const Signature& a = first.signature;
  const Signature& b = second.signature;
  const bool collective = first.side == Side::kCollective;
  if (a.replay_of != b.replay_of) {
    return "the CUDA graph that is replayed. On NCCL, the ranks that have "
           "captured a graph together must replay it together";
  }
  if (collective && a.op != b.op) return "the kind of call";
  if (a.captured != b.captured) {
    return "whether it is captured in a CUDA graph. On NCCL, all ranks of a "
           "call must capture it together, and then replay their graphs "
           "together";
  }
  if (a.ignored_tag != b.ignored_tag) {
    return "the tag. NCCL ignores tags, and pairs sends with receives in their "
           "order. Receive in the order of the sends";
  }
  // A sender and its receiver run different code, so one may have no label.
  if (a.label != b.label &&
      (collective || (!a.label.empty() && !b.label.empty()))) {
    return "the label";
  }
  // A tensor may be sent from or received into a flat buffer.
  if (!a.tensors.empty() && !b.tensors.empty() && a.tensors != b.tensors &&
      a.tensors != b.flat && a.flat != b.tensors) {
    return TensorDifference(a.tensors, b.tensors);
  }
  if (a.options != b.options) {
    const auto op = [](std::string_view options) {
      return options.substr(0, options.find(' '));
    };
    return op(a.options) != op(b.options) ? "the reduce op" : "the root";
  }
  const std::string difference = PartDifference(first, second);
  return difference.empty() ? PartDifference(second, first) : difference;
}

}  // namespace

std::string ArgumentsText(const Call& call) {
  const Signature& signature = call.signature;
  std::vector<std::string> words;
  if (!signature.tensors.empty()) {
    words.push_back(CutMiddle(signature.tensors, kMaxListBytes));
  } else if (!signature.input_splits.empty()) {
    words.push_back(absl::StrCat(
        "input splits ", CutMiddle(signature.input_splits, kMaxListBytes),
        "; output splits ", CutMiddle(signature.output_splits, kMaxListBytes)));
  } else if (!signature.gives.empty()) {
    words.push_back(absl::StrCat("gives ", ListText(signature.gives),
                                 "; takes ", ListText(signature.takes)));
  }
  if (!signature.order.empty()) {
    words.push_back(CutMiddle(signature.order, kMaxListBytes));
  }
  if (!signature.options.empty()) words.push_back(signature.options);
  if (call.side != Side::kCollective) {
    words.push_back(absl::StrCat(
        call.side == Side::kSend ? "to " : "from ",
        call.peer == kAnyRank ? "any rank" : absl::StrCat("rank ", call.peer),
        ", tag ", signature.ignored_tag.value_or(call.tag)));
  }
  if (signature.captured) words.emplace_back("captured");
  if (signature.replay_of != 0)
    words.push_back(absl::StrCat("replay of capture ", signature.replay_of));
  if (!signature.label.empty()) {
    words.push_back(
        absl::StrCat("\"", CutMiddle(signature.label, kMaxListBytes), "\""));
  }
  return absl::StrJoin(words, " ");
}

std::string CallText(const Call& call) {
  const std::string arguments = ArgumentsText(call);
  return absl::StrCat(call.signature.op, arguments.empty() ? "" : " ",
                      arguments);
}

Call Shortened(Call call) {
  constexpr size_t kMaxBytes = 200;
  constexpr size_t kMaxParts = 16;
  Signature& signature = call.signature;
  for (std::string* text :
       {&signature.tensors, &signature.input_splits, &signature.output_splits,
        &signature.order, &signature.label}) {
    if (text->size() > kMaxBytes) *text = CutMiddle(*text, kMaxBytes);
  }
  for (std::vector<std::string>* parts : {&signature.gives, &signature.takes}) {
    if (parts->size() > kMaxParts) parts->resize(kMaxParts);
  }
  return call;
}

std::optional<Disagreement> Compare(const Call& a, const Call& b) {
  Disagreement found{.what = Difference(a, b)};
  if (found.what.empty() && a.signature.order != b.signature.order) {
    found = {.kind = Kind::kStridedTensor,
             .what =
                 "the order of the elements in memory, which the backend "
                 "does not mend. Pass contiguous tensors"};
  }
  if (found.what.empty() || Has(a.allowed | b.allowed, found.kind)) {
    return std::nullopt;
  }
  return found;
}

}  // namespace lockstep::internal::inline check
