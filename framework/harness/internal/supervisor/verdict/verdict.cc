#include "lockstep/harness/internal/supervisor/verdict/verdict.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/harness/internal/supervisor/verdict/rank_failure.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline verdict {
namespace {

constexpr size_t kBriefBytes = 200;

void AddDetail(Detail detail, std::vector<Detail>& details) {
  const auto same = std::ranges::find_if(details, [&](const Detail& other) {
    return other.text == detail.text && other.raw_stack == detail.raw_stack &&
           other.why_no_stack == detail.why_no_stack;
  });
  if (same == details.end()) {
    details.push_back(std::move(detail));
  } else {
    same->ranks.insert(same->ranks.end(), detail.ranks.begin(),
                       detail.ranks.end());
  }
}

std::vector<int> RanksOf(const std::vector<Detail>& details) {
  std::vector<int> ranks;
  for (const Detail& detail : details) {
    ranks.insert(ranks.end(), detail.ranks.begin(), detail.ranks.end());
  }
  return ranks;
}

// Failures with the same sentence, file and line become one cause.
std::vector<Cause> GroupIntoCauses(std::vector<RankFailure> failures,
                                   const CallTableSnapshot& calls) {
  SortByTime(failures);
  std::vector<Cause> causes;
  std::vector<bool> needs_ranks;
  std::map<std::tuple<std::string, std::string, int>, size_t> indices;
  for (RankFailure& failure : failures) {
    Finding& finding = failure.finding;
    const auto [index, is_new] = indices.try_emplace(
        {finding.sentence, failure.file, failure.line}, causes.size());
    if (is_new) {
      causes.push_back({.kind = finding.kind,
                        .sentence = finding.sentence,
                        .file = failure.file,
                        .line = failure.line,
                        .notes = finding.notes});
      needs_ranks.push_back(!finding.whole_sentence);
    }
    Cause& cause = causes[index->second];
    AddDetail({{failure.rank},
               finding.details,
               failure.raw_stack,
               failure.why_no_stack},
              cause.details);
    if (failure.from_checker) AddRowsOfAllMembers(calls, finding);
    cause.rows.insert(cause.rows.end(), finding.rows.begin(),
                      finding.rows.end());
  }
  for (size_t i = 0; i < causes.size(); ++i) {
    if (!needs_ranks[i]) continue;
    causes[i].sentence.insert(0, NameRanks(RanksOf(causes[i].details)) + " ");
  }
  return causes;
}

// Describes a consequence in one line.
Detail Summarize(const RankFailure& failure) {
  const Finding& finding = failure.finding;
  std::string text = failure.timing.lost_connection
                         ? "lost a connection in " + failure.where
                         : finding.sentence;
  if (!finding.rows.empty()) {
    const Row& call = finding.rows.back();
    absl::StrAppend(&text, " (", call.action, call.arguments.empty() ? "" : " ",
                    call.arguments, ")");
  }
  if (!finding.details.empty()) {
    std::string_view message = finding.details;
    // Gloo's messages start with its own file and line, and end with general
    // advice.
    if (const size_t end = message.find("] ");
        message.starts_with("[/") && end != std::string_view::npos) {
      message.remove_prefix(end + 2);
      message = message.substr(0, message.find(". "));
    }
    absl::StrAppend(
        &text, ": ",
        message.substr(0, std::min(message.find('\n'), kBriefBytes)));
  }
  return {.ranks = {failure.rank}, .text = text};
}

// Returns whether the stop interrupted anything but the rank's wait for its
// peers to finish.
bool WasInterrupted(const RankRecord& rank, const TestRecord& record) {
  return record.WasStopped(rank) && !rank.IsAbsent() &&
         (!rank.HasFinished() || rank.stage == RankStage::kExiting);
}

// Says where the interrupted ranks were, as `verb` followed by a place such as
// "in the test body, at Sync()".
std::vector<Detail> InterruptedRanks(const TestRecord& record,
                                     std::string_view verb) {
  std::vector<Detail> details;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (!WasInterrupted(rank, record)) continue;
    Detail detail{.ranks = {i},
                  .text = absl::StrCat(verb, "in ", rank.Where()),
                  .raw_stack = record.CutShort()
                                   ? rank.requested_stack.value_or("")
                                   : ""};
    if (rank.barrier) absl::StrAppend(&detail.text, ", at ", *rank.barrier);
    if (record.CutShort() && !rank.requested_stack) {
      detail.why_no_stack =
          "it did not answer in time; it may be stopped, not yet in main(), "
          "or blocking SIGURG";
    }
    AddDetail(std::move(detail), details);
  }
  return details;
}

// Adds the stacks of the program's threads other than the main ones.
void AddOtherThreads(const TestRecord& record, std::vector<Detail>& details) {
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    for (const auto& [thread, stack] : record.ranks[i].thread_stacks) {
      if (MayRunTheProgram(record.calls, i, thread))
        AddDetail({{i}, "on another thread", stack}, details);
    }
  }
}

std::optional<Cause> FindTimeout(const TestRecord& record) {
  if (!record.DeadlinePassed()) return std::nullopt;
  std::map<std::string, std::vector<int>> ranks_by_place;
  std::vector<int> finished;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.IsAbsent()) continue;
    (WasInterrupted(rank, record) ? ranks_by_place[rank.Where()] : finished)
        .push_back(i);
  }
  if (ranks_by_place.empty()) return std::nullopt;

  Cause cause{.kind = Kind::kTimeout,
              .sentence = absl::StrCat(record.stop->deadline, " passed with ",
                                       NameRanksByKey(ranks_by_place, "in")),
              .details = InterruptedRanks(record, "")};
  if (!finished.empty()) {
    cause.details.push_back({.ranks = finished, .text = "had finished"});
  }
  AddOtherThreads(record, cause.details);
  return cause;
}

std::optional<Cause> FindSkipMismatch(const TestRecord& record) {
  Cause cause{.kind = Kind::kSkipMismatch};
  std::vector<int> others;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const std::optional<Skip>& skip = record.ranks[i].skip;
    if (!skip) {
      if (!record.ranks[i].IsAbsent()) others.push_back(i);
      continue;
    }
    if (cause.details.empty()) {
      cause.file = skip->file;
      cause.line = skip->line;
    }
    AddDetail({.ranks = {i}, .text = skip->message}, cause.details);
  }
  if (others.empty() || cause.details.empty()) return std::nullopt;
  cause.sentence = absl::StrCat(
      NameRanks(RanksOf(cause.details)), " skipped and ", NameRanks(others),
      " did not. Skip on all ranks alike, or use RunIf()");
  return cause;
}

// If all ranks skipped, returns the lowest rank's skip with the reasons of all.
std::optional<Skip> CommonSkip(const TestRecord& record) {
  std::optional<Skip> common;
  std::vector<Detail> reasons;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const std::optional<Skip>& skip = record.ranks[i].skip;
    if (!skip && record.ranks[i].IsAbsent()) continue;
    if (!skip) return std::nullopt;
    if (!common) common = skip;
    AddDetail({.ranks = {i}, .text = skip->message}, reasons);
  }
  if (common && reasons.size() > 1) {
    common->message = absl::StrJoin(
        reasons, "\n", [](std::string* out, const Detail& reason) {
          absl::StrAppend(out, NameRanks(reason.ranks), ": ", reason.text);
        });
  }
  return common;
}

bool EndedWell(const RankRecord& rank) {
  return (rank.EndedInOrder() || rank.IsAbsent()) && rank.failures.empty() &&
         !rank.error;
}

Cause ToCause(Finding finding) {
  return {.kind = finding.kind,
          .sentence = std::move(finding.sentence),
          .rows = std::move(finding.rows),
          .notes = std::move(finding.notes)};
}

// A rank that was killed had no chance to end the processes that it started.
bool MayBeOfAKilledProcess(const Leak& leak, const TestRecord& record) {
  if (!leak.rank) return record.LostAProcess();
  const RankRecord& rank = record.ranks[*leak.rank];
  return rank.IsAbsent() || (rank.restarts > 0 && !leak.of_last_process);
}

std::optional<Cause> FindLeaks(const TestRecord& record) {
  constexpr size_t kMaxShown = 16;
  Cause cause{.kind = Kind::kLeak};
  std::vector<int> ranks;
  size_t count = 0;
  for (const Leak& leak : record.leaks) {
    if (MayBeOfAKilledProcess(leak, record)) continue;
    if (leak.rank) ranks.push_back(*leak.rank);
    if (++count <= kMaxShown) cause.notes.push_back(leak.command);
  }
  if (count == 0) return std::nullopt;
  cause.sentence = absl::StrCat(
      ranks.size() == count ? NameRanks(ranks) : "the ranks", " left ",
      count == 1 ? "a process" : absl::StrCat(count, " processes"), " running");
  cause.notes.emplace_back(
      "Lockstep has killed what was left, and its children. End and wait for "
      "each process that a "
      "test starts. If a global's destructor does that, use Spawn()");
  return cause;
}

// A rank that is left out of a check does nothing in it. That could be a false
// pass, unless the ranks that the check names really make it.
std::optional<Cause> FindCheckThatNobodyMade(const TestRecord& record) {
  if (record.losses_at_last_meeting != record.Losses()) return std::nullopt;
  std::map<std::vector<int>, int64_t> made;
  for (const RankRecord& rank : record.ranks) {
    for (const auto& [ranks, count] : rank.checks_made)
      made[ranks] = std::max(made[ranks], count);
  }
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    for (const auto& [among, left] : record.ranks[i].checks_left_to_others) {
      int64_t made_by_others = 0;
      for (const auto& [ranks, count] : made) {
        if (among.empty() ? !std::ranges::binary_search(ranks, i)
                          : ranks == among) {
          made_by_others += count;
        }
      }
      const bool may_name_an_absent_rank = std::ranges::any_of(
          among.empty() ? AllRanks(record.ranks.size()) : among,
          [&](int rank) { return record.ranks[rank].IsAbsent(); });
      if (made_by_others >= left || may_name_an_absent_rank) continue;
      return Cause{
          .sentence = absl::StrCat(
              "a check has nothing to compare: rank ", i, " made it among ",
              among.empty() ? "the members of a group that it is not in"
                            : NameRanks(among),
              ", and none of those made the call"),
          .notes = {"each of the ranks that a check is among must make it"}};
    }
  }
  return std::nullopt;
}

// Adds the causes that count only if every rank ended well, or else the skip.
void AddLateCauses(const TestRecord& record, Verdict& verdict) {
  std::optional<Skip> skip = CommonSkip(record);
  if (!skip) {
    for (const auto find : {FindPartlyChecked, FindUnanswered}) {
      if (std::optional<Finding> finding = find(record.calls))
        verdict.causes.push_back(ToCause(*std::move(finding)));
    }
    if (std::optional<Cause> check = FindCheckThatNobodyMade(record))
      verdict.causes.push_back(*std::move(check));
  }
  if (std::optional<Cause> leak = FindLeaks(record))
    verdict.causes.push_back(*std::move(leak));
  if (!verdict.causes.empty()) return;
  for (std::string& sentence : std::exchange(verdict.unmet_plans, {})) {
    if (!skip) verdict.causes.push_back({.sentence = std::move(sentence)});
  }
  verdict.skip = std::move(skip);
}

bool AnyIs(const std::vector<Cause>& causes,
           std::initializer_list<Kind> kinds) {
  return std::ranges::any_of(causes, [&](const Cause& cause) {
    return std::ranges::count(kinds, cause.kind) > 0;
  });
}

// Gloo closes its connections when a call times out.
bool MentionsFailedWait(const Cause& cause) {
  const auto mentions = [](const std::string& text) {
    return MentionsTimeout(text) || MentionsLostConnection(text);
  };
  return std::ranges::any_of(cause.details, mentions, &Detail::text) ||
         (cause.kind == Kind::kException &&
          std::ranges::any_of(cause.notes, mentions));
}

void AddCalls(const TestRecord& record, Verdict& verdict) {
  if (!record.failed_waits.empty() &&
      std::ranges::any_of(verdict.causes, MentionsFailedWait)) {
    verdict.waits = record.failed_waits;
  } else if (record.stop &&
             !AnyIs(verdict.causes,
                    {Kind::kDeadlock, Kind::kCollectiveMismatch,
                     Kind::kStridedTensor, Kind::kBufferRace}) &&
             (record.DeadlinePassed() || !record.calls.waits.empty())) {
    verdict.waits = WaitRows(record.calls, StatesOf(record));
  }
  if (AnyIs(verdict.causes, {Kind::kTimeout, Kind::kCrash, Kind::kEarlyExit})) {
    verdict.last_calls = LastCalls(record.calls);
  }
}

}  // namespace

Verdict Judge(const TestRecord& record) {
  Verdict verdict{.injected = InjectedFaults(record),
                  .unmet_plans = UnmetPlans(record)};
  RankFailures failures = FindRankFailures(record);
  verdict.causes = GroupIntoCauses(std::move(failures.causes), record.calls);
  if (record.error) {
    verdict.causes.push_back({.sentence = record.error->message});
  }
  if (verdict.causes.empty()) {
    if (std::optional<Cause> mismatch = FindSkipMismatch(record)) {
      verdict.causes.push_back(*std::move(mismatch));
    } else {
      // Nothing explains the lost connections, so they are the causes.
      verdict.causes = GroupIntoCauses(std::exchange(failures.consequences, {}),
                                       record.calls);
    }
  }
  for (const RankFailure& consequence : failures.consequences) {
    AddDetail(Summarize(consequence), verdict.consequences);
  }

  if (!verdict.causes.empty()) {
    for (Detail& detail : InterruptedRanks(
             record, record.DeadlinePassed() ? "stopped at the deadline, "
                                             : "stopped by Lockstep ")) {
      verdict.consequences.push_back(std::move(detail));
    }
  } else if (record.nccl_hang) {
    verdict.causes.push_back(ToCause(*record.nccl_hang));
  } else if (record.Deadlocked()) {
    verdict.causes.push_back(ToCause(
        DescribeDeadlock(record.calls, StatesOf(record), record.stop->stuck)));
  } else if (std::optional<Cause> timeout = FindTimeout(record)) {
    verdict.causes.push_back(*std::move(timeout));
  } else if (record.ranks.empty() ||
             !std::ranges::all_of(record.ranks, EndedWell)) {
    verdict.causes.push_back(
        {.sentence = "not every rank delivered a verdict and exited"});
  } else {
    AddLateCauses(record, verdict);
  }
  AddCalls(record, verdict);
  for (const RankRecord& rank : record.ranks) {
    verdict.dropped_failures += rank.dropped_failures;
    verdict.drew_unseeded |= rank.drew_unseeded;
  }
  return verdict;
}

}  // namespace lockstep::internal::inline verdict
