#include "lockstep/check/internal/supervisor/nccl/hang.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline nccl {
namespace {

constexpr int kMaxCallsOfBatch = 4;

struct RuleText {
  std::string_view rule;
  std::string_view advice;
};

RuleText TextOf(Rule rule) {
  switch (rule) {
    case Rule::kReceiveBlocksStream:
      return {
          "NCCL runs the calls on a stream one after another, so a send cannot "
          "start before an earlier receive has ended, even with no wait() "
          "between them",
          "let one side send first. Or batch these calls with "
          "startCoalescing() and endCoalescing(), which Gloo lacks"};
    case Rule::kSendMayBlock:
      return {
          "on NCCL a send may block its stream until the receive has started. "
          "Small sends finish early, so this can pass at one size and hang at "
          "a larger one",
          "let one side receive first. Or batch these calls with "
          "startCoalescing() and endCoalescing(), which Gloo lacks"};
    case Rule::kFirstTransferBlocksHost:
      return {
          "on NCCL the first send to a peer in a group, and the first receive "
          "from it, block the host until that peer makes the matching call",
          "let one side receive first while the other sends. Or batch these "
          "calls with startCoalescing() and endCoalescing(), which Gloo lacks"};
    case Rule::kGroupSharesStream:
      return {
          "NCCL runs a group's collectives and batches one after another on "
          "one stream, and in an eager group all its sends and receives too",
          "make these calls in the same order on all ranks, batch the sends "
          "and receives together, or give them a group of their own"};
    case Rule::kFirstUseNeedsAll:
      return {
          "the first collective or batch in a lazy NCCL group blocks the host "
          "until every member has made its own first",
          "begin with a collective of the whole group, such as barrier()"};
    case Rule::kBatchedNeedsBatched:
      return {
          "a lazy NCCL group has other communicators for batched calls than "
          "for unbatched ones, so a batched call never meets an unbatched one",
          "batch both the send and its receive, or neither"};
    case Rule::kCollectiveOrder:
      return {
          "NCCL needs all ranks to issue their collectives in one order, also "
          "those of different groups",
          "make these calls in the same order on all ranks"};
    case Rule::kWaitOrdersLaterCalls:
      return {
          "on NCCL a call starts only after all that its thread has waited "
          "for, and ends only after its peers have started theirs",
          "make all these calls before waiting for any, or make them in the "
          "same order on all ranks"};
    case Rule::kPeerHasFinished:
      return {"a call on NCCL waits until its peers make the matching call",
              "make the matching call on each peer"};
    case Rule::kUnorderedThreads:
      return {
          "several threads of a rank make these calls in no fixed order, and "
          "NCCL runs the calls on a stream one after another",
          "make these calls from one thread, or give each thread a group of "
          "its own"};
  }
  return {};
}

std::string Prediction(const Hang& hang) {
  constexpr std::string_view kByMode[] = {"", " if the group is lazy",
                                          " if the group is eager"};
  return absl::StrCat(hang.certain ? "will" : "may", " hang on NCCL",
                      kByMode[static_cast<int>(hang.mode)]);
}

// Of a batch, only the first calls with `ranks` are shown.
std::vector<Row> RowsOf(const Operation& operation, const std::set<int>& ranks,
                        const CallTableSnapshot& snapshot) {
  if (operation.calls.empty())
    return {{.rank = operation.rank, .action = operation.barrier}};
  std::vector<Row> rows;
  const auto is_involved = [&](const Call& call) {
    return call.side == Side::kCollective || ranks.contains(call.peer);
  };
  const bool any_involved = std::ranges::any_of(operation.calls, is_involved);
  for (const Call& call : operation.calls) {
    if (any_involved && !is_involved(call)) continue;
    if (std::ssize(rows) == kMaxCallsOfBatch) break;
    Row& row = rows.emplace_back(RowOf(call, snapshot));
    if (call.batched) row.action += ", batched";
    if (snapshot.groups.contains(call.group))
      row.arguments = PlacedArguments(call, snapshot.groups.at(call.group));
  }
  return rows;
}

}  // namespace

Finding DescribeHangs(const std::vector<Hang>& hangs,
                      const CallTableSnapshot& snapshot) {
  const Hang& hang = hangs.front();
  std::vector<OperationPtr> operations = hang.operations;
  std::ranges::sort(operations, {}, [](const OperationPtr& operation) {
    return operation->position;
  });
  std::set<int> hanging = hang.yet_to_call;
  for (const OperationPtr& each : operations) hanging.insert(each->rank);
  std::set<int> involved = hang.finished;
  involved.insert(hanging.begin(), hanging.end());

  const RuleText text = TextOf(hang.rule);
  Finding finding{
      .kind = Kind::kDeadlock,
      .sentence = absl::StrCat(NameRanks({hanging.begin(), hanging.end()}), " ",
                               Prediction(hang)),
      .whole_sentence = true,
      .notes = {std::string(text.rule), std::string(text.advice)}};
  // Ranks with equal rows share a line, so only numbers can show each rank's
  // order.
  std::map<int, int> counts;
  std::map<int, std::set<int>> threads;
  for (const OperationPtr& each : operations)
    threads[each->rank].insert(each->thread);
  for (const OperationPtr& each : operations) {
    for (Row& row : RowsOf(*each, involved, snapshot)) {
      row.action.insert(0, absl::StrCat(counts[row.rank] + 1, ". "));
      if (const std::set<int>& own = threads[row.rank]; own.size() > 1) {
        absl::StrAppend(&row.action, ", thread ",
                        std::distance(own.begin(), own.find(each->thread)) + 1);
      }
      finding.rows.push_back(std::move(row));
    }
    ++counts[each->rank];
  }
  std::ranges::stable_sort(finding.rows, {}, &Row::rank);
  for (const int rank : hang.yet_to_call)
    finding.rows.push_back({rank, "yet to make", "the matching call"});
  for (const int rank : hang.finished)
    finding.rows.push_back({rank, "finished", "without the matching call"});

  if (hang.rule == Rule::kWaitOrdersLaterCalls &&
      std::ranges::any_of(operations, [](const OperationPtr& each) {
        return each->calls.empty();
      })) {
    finding.notes.emplace_back(
        "a plain wait() blocks the host only on nccl_on_cpu. On a GPU the host "
        "blocks when it reads the result or synchronizes");
  }
  if (hang.only_in_mode) {
    finding.notes.emplace_back(
        hang.mode == NcclMode::kLazy
            ? "this holds only for lazy groups, such as any plain "
              "ProcessGroupNCCL"
            : "this holds only for eager groups, which are connected with "
              "eagerConnectSingleDevice()");
  }
  for (size_t i = 1; i < hangs.size(); ++i) {
    finding.notes.push_back(absl::StrCat("also, the program ",
                                         Prediction(hangs[i]), ": ",
                                         TextOf(hangs[i].rule).rule));
  }
  return finding;
}

}  // namespace lockstep::internal::inline nccl
