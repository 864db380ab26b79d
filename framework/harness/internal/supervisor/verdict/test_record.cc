#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal::inline verdict {
namespace {

Result ToResult(const Message& message, const RankRecord& rank) {
  return {.type = static_cast<MessageType>(message.type),
          .file = std::string(message.text(0)),
          .line = static_cast<int>(message.number),
          .message =
              std::string(absl::StripTrailingAsciiWhitespace(message.text(1))),
          .exception_type = std::string(message.text(2)),
          .raw_stack = std::string(message.text(3)),
          .where = rank.Where(),
          .time = message.time};
}

void AddFailure(Result failure, RankRecord& rank) {
  // The failure that ends a test is kept, however many came before it.
  const bool first_fatal =
      failure.type != kNonFatalFailure && !rank.first_fatal;
  if (first_fatal) rank.first_fatal = failure.time;
  if (!first_fatal && (rank.failures.size() >= RankRecord::kMaxFailures ||
                       rank.failure_bytes >= RankRecord::kMaxFailureBytes)) {
    ++rank.dropped_failures;
    return;
  }
  rank.failure_bytes += failure.message.size();
  rank.failures.push_back(std::move(failure));
}

Result ToProblem(const Message& message, const RankRecord& rank) {
  Problem problem = FromBytes<Problem>(message.text(0))
                        .value_or(Problem{.sentence = "sent a damaged report"});
  return {.type = problem.refusal ? kFatalFailure : kNonFatalFailure,
          .where = rank.Where(),
          .time = message.time,
          .problem = std::move(problem)};
}

std::vector<int> ParseRanks(std::string_view list, size_t world_size) {
  std::vector<int> ranks;
  for (const std::string_view word : absl::StrSplit(list, ',')) {
    if (size_t rank; absl::SimpleAtoi(word, &rank) && rank < world_size) {
      ranks.push_back(static_cast<int>(rank));
    }
  }
  if (ranks.size() == world_size) ranks.clear();
  return ranks;
}

void AddProperty(const Message& message, RankRecord& rank) {
  const std::string key(message.text(0));
  if (rank.properties.size() < RankRecord::kMaxProperties ||
      rank.properties.contains(key)) {
    rank.properties[key] = message.text(1);
  } else if (rank.failures.empty()) {
    AddFailure(
        {.message = absl::StrCat("A rank can record at most ",
                                 RankRecord::kMaxProperties, " properties."),
         .where = rank.Where(),
         .time = message.time},
        rank);
  }
}

void AddSanitizerReport(const Message& message, RankRecord& rank) {
  // A spawned rank's leaks are reported again as it exits.
  if (std::ranges::any_of(rank.failures, [&](const Result& earlier) {
        return earlier.problem &&
               std::ranges::count(earlier.problem->notes, message.text(0)) > 0;
      })) {
    return;
  }
  AddFailure({.where = rank.Where(),
              .time = message.time,
              .problem = Problem{.kind = Kind::kSanitizer,
                                 .sentence = "got a sanitizer's report in " +
                                             rank.Where(),
                                 .notes = {std::string(message.text(0))}}},
             rank);
}

void Leave(Absence absence, RankRecord& rank) {
  rank.absence = absence;
  rank.barrier.reset();
}

void AddFiredInjection(const Message& message, int rank, TestRecord& record) {
  const std::optional<InjectionRequest> request =
      FromBytes<InjectionRequest>(message.text(0));
  const InjectionPlan& injection_plan = record.injection_plan;
  if (!request || static_cast<size_t>(request->index) >=
                      (request->is_hold ? injection_plan.holds.size()
                                        : injection_plan.faults.size())) {
    return;
  }
  record.injections.push_back(
      {.rank = rank, .request = *request, .time = message.time});
  if (request->is_hold || !injection_plan.faults[request->index].IsFinal())
    return;
  Leave(injection_plan.faults[request->index].action == PlannedFault::kKill
            ? Absence::kKilled
            : Absence::kFrozen,
        record.ranks[rank]);
}

std::string FateOf(const RankRecord& rank) {
  if (!rank.IsAbsent() && rank.first_fatal) return "had failed";
  constexpr const char* kByAbsence[] = {"had finished", "had been killed",
                                        "was frozen", "had died"};
  return kByAbsence[static_cast<int>(rank.absence)];
}

void EnterBarrier(const Message& message, size_t world_size, RankRecord& rank) {
  rank.barrier = message.text(0);
  rank.barrier_has_payload = !message.text(1).empty();
  rank.barrier_thread = static_cast<int>(message.number);
  ++rank.barriers;
  rank.barrier_ranks = ParseRanks(message.text(1), world_size);
}

void Finish(const Message& message, RankRecord& rank) {
  rank.finished = message.time;
  rank.would_stay = message.text(0) == kWouldStay;
  rank.set_up_holds_state |= rank.would_stay && !message.text(1).empty();
  if (message.number == 0 || !rank.failures.empty()) return;
  AddFailure({.message = "GoogleTest recorded a failure, but its listeners "
                         "were not told which.",
              .where = rank.Where(),
              .time = message.time},
             rank);
}

}  // namespace

std::string RankRecord::Where() const {
  if (phase == Phase::kBody) return "the test body";
  return absl::StrCat(phase == Phase::kStartUp ? "start-up" : "teardown", " (",
                      step, ")");
}

bool TestRecord::WasStopped(const RankRecord& rank) const {
  // With a fault it was dying by itself, however late we learnt of its end.
  if (!stop || rank.error || rank.fault) return false;
  return !rank.end || rank.end->time > stop->time;
}

bool TestRecord::AnyAbsent() const {
  return std::ranges::any_of(ranks, &RankRecord::IsAbsent);
}

std::vector<RankState> StatesOf(const TestRecord& record) {
  std::vector<RankState> states;
  states.reserve(record.ranks.size());
  for (const RankRecord& rank : record.ranks) {
    states.push_back(
        {.finished = rank.finished || rank.awaits_futures || rank.IsAbsent(),
         .absent = rank.IsAbsent(),
         .fate = FateOf(rank),
         .barrier = rank.barrier.value_or(""),
         .barrier_ranks = rank.barrier_ranks,
         .barrier_stack = rank.barrier_thread == rank.main_thread
                              ? rank.requested_stack.value_or("")
                              : ""});
  }
  return states;
}

void Apply(const Message& message, int rank_number, TestRecord& record) {
  RankRecord& rank = record.ranks[rank_number];
  if (message.type == kRequestedStack) rank.requested_stack = message.text(0);
  if (message.type == kFinalStack) rank.final_stack = message.text(0);
  if (record.stop && message.time > record.stop->time) return;

  switch (message.type) {
    case kStarted:
      rank.main_thread = static_cast<int>(message.number);
      break;
    case kStep:
      rank.phase = static_cast<Phase>(message.number);
      rank.step = message.text(0);
      break;
    case kNonFatalFailure:
    case kFatalFailure:
    case kException:
      AddFailure(ToResult(message, rank), rank);
      break;
    case kProblem:
      AddFailure(ToProblem(message, rank), rank);
      break;
    case kSkip:
      if (!rank.skip) rank.skip = ToResult(message, rank);
      break;
    case kProperty:
      AddProperty(message, rank);
      break;
    case kInjectionRequest:
      AddFiredInjection(message, rank_number, record);
      break;
    case kAwaitFutures:
      rank.awaits_futures = message.time;
      break;
    case kDrewUnseeded:
      rank.drew_unseeded = true;
      break;
    case kCheckAmong:
      ++(message.number != 0 ? rank.checks_made
                             : rank.checks_left_to_others)[ParseRanks(
          message.text(0), record.ranks.size())];
      break;
    case kEventCounts:
      rank.event_counts =
          FromBytes<EventCounts>(message.text(0)).value_or(EventCounts());
      break;
    case kSanitizerReport:
      AddSanitizerReport(message, rank);
      break;
    case kBarrier:
      if (!rank.IsAbsent()) EnterBarrier(message, record.ranks.size(), rank);
      break;
    case kFinished:
      Finish(message, rank);
      break;
    case kLastWords:
      rank.last_words = message.text(0);
      break;
    case kFatalSignal:
      rank.fault = {.signal = static_cast<int>(message.number),
                    .where = rank.Where(),
                    .time = message.time};
      break;
    case kRecovered:
      rank.fault.reset();
      rank.final_stack.reset();
      break;
    default:
      break;
  }
}

void ApplyEnd(const RankEnd& end, int rank_number, TestRecord& record) {
  RankRecord& rank = record.ranks[rank_number];
  rank.end = end;
  if (rank.expects_death && rank.HasBegun() && !rank.finished &&
      !rank.IsAbsent() && !record.WasStopped(rank) &&
      end.status != ExitStatus::Exited(kGaveUpStatus)) {
    Leave(Absence::kDied, rank);
  }
}

void ExcuseAbsent(const TestRecord& record, CallTableSnapshot& calls) {
  const auto absent = [&](int rank) { return record.ranks[rank].IsAbsent(); };
  std::erase_if(calls.waits,
                [&](const Wait& wait) { return absent(wait.rank); });
  for (auto& [id, group] : calls.groups) {
    if (std::ranges::any_of(group.ranks, absent))
      group.had_failed_call = group.aborted = group.lost_a_member = true;
  }
}

std::map<std::string, std::string> MergeProperties(const TestRecord& record) {
  std::map<std::string, std::string> merged;
  std::set<std::string> differing;
  for (const RankRecord& rank : record.ranks) {
    for (const auto& [key, value] : rank.properties) {
      if (merged.try_emplace(key, value).first->second != value) {
        differing.insert(key);
      }
    }
  }
  for (size_t i = 0; i < record.ranks.size(); ++i) {
    for (const auto& [key, value] : record.ranks[i].properties) {
      if (differing.contains(key)) {
        merged.try_emplace(absl::StrCat(key, ".rank", i), value);
      }
    }
  }
  return merged;
}

}  // namespace lockstep::internal::inline verdict
