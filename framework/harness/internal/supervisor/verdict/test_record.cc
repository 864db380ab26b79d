#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

#include <algorithm>
#include <set>
#include <utility>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline verdict {
namespace {

void MarkAbsent(Absence absence, RankRecord& rank) {
  rank.absence = absence;
  rank.barrier.reset();
}

// The rank counts as starting from now on, so its peers' barriers wait for it.
void MarkForRestart(RankRecord& rank) {
  if (std::exchange(rank.awaits_restart, true)) return;
  ++rank.restarts;
  rank.barrier.reset();
  rank.barriers = 0;
  rank.stage = RankStage::kRunning;
}

// Enters one message of a rank into the record. It trusts no number in it.
class MessageRecorder {
 public:
  MessageRecorder(absl::Duration time, int rank, TestRecord& record)
      : time_(time),
        rank_number_(rank),
        rank_(record.ranks[rank]),
        record_(record) {}

  void operator()(const CrashReport& report) {
    rank_.Apply(report, time_);
    if (std::holds_alternative<crash_report::FatalSignal>(report))
      rank_.fatal_signal_where = rank_.Where();
    if (const auto* found = std::get_if<crash_report::SanitizerReport>(&report))
      AddSanitizerReport(found->summary);
  }

  void operator()(const ChildStarted& started) { rank_.pid = started.pid; }

  void operator()(const to_supervisor::Step& step) {
    rank_.step_kind = step.kind;
    rank_.step = step.name;
  }

  void operator()(const ExceptionThrown& exception) {
    AddFailure({.finding = {Kind::kException,
                            absl::StrCat("threw ", exception.type, " in ",
                                         rank_.Where()),
                            exception.message},
                .timing = FailureTiming::OfException(exception, time_),
                .raw_stack = exception.raw_stack,
                .already_reported = exception.already_reported},
               /*fatal=*/true);
  }

  void operator()(const to_supervisor::AssertionFailed& assertion) {
    RankFailure failure{.finding = assertion.finding,
                        .timing = {time_},
                        .file = assertion.file,
                        .line = assertion.line};
    if (Finding& finding = failure.finding; !finding.whole_sentence) {
      finding.sentence += " in " + rank_.Where();
      failure.timing.lost_connection = MentionsLostConnection(finding.details);
    }
    AddFailure(std::move(failure), assertion.fatal);
  }

  void operator()(const Finding& finding) {
    const FailureTiming timing{
        .time = time_ - absl::Nanoseconds(finding.age_ns),
        .lost_connection =
            finding.kind == Kind::kException &&
            std::ranges::any_of(finding.notes, MentionsLostConnection)};
    AddFailure({.finding = finding, .timing = timing, .from_checker = true},
               /*fatal=*/finding.refusal);
  }

  void operator()(const to_supervisor::Skipped& skip) {
    if (rank_.skip) return;
    rank_.skip = {.file = skip.file,
                  .line = skip.line,
                  .message = std::string(
                      absl::StripTrailingAsciiWhitespace(skip.message)),
                  .time = time_};
  }

  void operator()(const to_supervisor::Property& property) {
    if (rank_.properties.size() < RankRecord::kMaxProperties ||
        rank_.properties.contains(property.key)) {
      rank_.properties[property.key] = property.value;
    } else {
      FailUnlessFailed(absl::StrCat("A rank can record at most ",
                                    RankRecord::kMaxProperties,
                                    " properties."));
    }
  }

  void operator()(const to_supervisor::EnterBarrier& barrier) {
    if (rank_.IsAbsent() || rank_.awaits_restart) return;
    rank_.barrier_numbers = barrier.numbers;
    rank_.barrier = barrier.call;
    rank_.barrier_ranks = SomeRanks(barrier.ranks);
    rank_.barrier_has_payload = !barrier.ranks.empty();
    rank_.barrier_thread = barrier.thread;
    ++rank_.barriers;
  }

  void operator()(const InjectionRequest& request) {
    const InjectionPlan& plan = record_.injection_plan;
    if (static_cast<size_t>(request.index) >=
        (request.is_hold ? plan.holds.size() : plan.faults.size())) {
      return;
    }
    record_.injections.push_back(
        {.rank = rank_number_, .request = request, .time = time_});
    if (request.is_hold || !plan.faults[request.index].IsFinal()) return;
    const PlannedFault& fault = plan.faults[request.index];
    if (fault.action == PlannedFault::kRestart) return MarkForRestart(rank_);
    MarkAbsent(fault.Kills() ? Absence::kKilled : Absence::kFrozen, rank_);
  }

  void operator()(const to_supervisor::AwaitFutures& /*request*/) {
    rank_.awaits_futures = time_;
  }
  void operator()(const to_supervisor::DrewUnseeded& /*drew*/) {
    rank_.drew_unseeded = true;
  }
  void operator()(const to_supervisor::CheckAmong& check) {
    auto& counts =
        check.takes_part ? rank_.checks_made : rank_.checks_left_to_others;
    ++counts[SomeRanks(check.ranks)];
  }
  void operator()(const EventCounts& counts) { rank_.event_counts = counts; }

  void operator()(const to_supervisor::CaseFinished& finished) {
    rank_.set_up_used_case_state = finished.set_up_used_case_state;
    Finish(RankStage::kCaseFinished, finished.failed);
  }
  void operator()(const to_supervisor::Finished& finished) {
    Finish(RankStage::kFinished, finished.failed);
  }

  // These leave no trace in the record.
  void operator()(const to_supervisor::AwaitCase& /*request*/) {}
  void operator()(const to_supervisor::PortRequest& /*request*/) {}
  void operator()(const RecorderEvent& /*event*/) {}
  void operator()(const NcclEvent& /*event*/) {}

 private:
  void AddSanitizerReport(const std::string& summary) {
    // A spawned rank's leaks are reported a second time as it exits.
    if (std::ranges::any_of(rank_.failures, [&](const RankFailure& earlier) {
          return std::ranges::count(earlier.finding.notes, summary) > 0;
        })) {
      return;
    }
    (*this)(Finding{.kind = Kind::kSanitizer,
                    .sentence = "got a sanitizer's report in " + rank_.Where(),
                    .notes = {summary}});
  }

  void Finish(RankStage stage, bool failed) {
    if (!rank_.awaits_restart) rank_.stage = std::max(rank_.stage, stage);
    rank_.finish_time = time_;
    if (!failed) return;
    FailUnlessFailed(
        "GoogleTest recorded a failure, but its listeners were not told "
        "which.");
  }

  void FailUnlessFailed(const std::string& message) {
    if (rank_.failures.empty())
      (*this)(to_supervisor::AssertionFailed{
          .finding = {Kind::kAssertion, "failed", message}});
  }

  void AddFailure(RankFailure failure, bool fatal) {
    failure.rank = rank_number_;
    failure.where = rank_.Where();
    absl::StripTrailingAsciiWhitespace(&failure.finding.details);
    // The failure that ends a test is kept, however many came before it.
    const bool first_fatal = fatal && !rank_.first_fatal;
    if (first_fatal) rank_.first_fatal = time_;
    if (!first_fatal && (rank_.failures.size() >= RankRecord::kMaxFailures ||
                         rank_.failure_bytes >= RankRecord::kMaxFailureBytes)) {
      ++rank_.dropped_failures;
      return;
    }
    rank_.failure_bytes += failure.finding.details.size();
    rank_.failures.push_back(std::move(failure));
  }

  // Drops the ranks that do not exist. Returns an empty list for all ranks.
  std::vector<int> SomeRanks(std::vector<int> ranks) const {
    std::erase_if(ranks, [&](int rank) {
      return rank < 0 || rank >= std::ssize(record_.ranks);
    });
    if (ranks.size() == record_.ranks.size()) ranks.clear();
    return ranks;
  }

  const absl::Duration time_;
  const int rank_number_;
  RankRecord& rank_;
  TestRecord& record_;
};

bool IsStack(const to_supervisor::Message& message) {
  const auto* report = std::get_if<CrashReport>(&message);
  return std::get_if<crash_report::FinalStack>(report) != nullptr ||
         std::get_if<crash_report::RequestedStack>(report) != nullptr ||
         std::get_if<crash_report::ThreadStack>(report) != nullptr;
}

std::string StatusText(const RankRecord& rank) {
  if (!rank.IsAbsent() && rank.first_fatal) return "had failed";
  constexpr const char* kByAbsence[] = {"had finished", "had been killed",
                                        "was frozen", "had died"};
  return kByAbsence[static_cast<int>(rank.absence)];
}

}  // namespace

std::string RankRecord::Where() const {
  if (step_kind == StepKind::kBody) return "the test body";
  return absl::StrCat(step_kind == StepKind::kStartUp ? "start-up" : "teardown",
                      " (", step, ")");
}

bool TestRecord::WasStopped(const RankRecord& rank) const {
  // After a fatal signal the rank was dying anyway, however late we saw its
  // end.
  if (!stop || rank.error || rank.fatal_signal) return false;
  return !rank.end || rank.end->time > stop->time;
}

int TestRecord::Losses() const {
  int losses = 0;
  for (const RankRecord& rank : ranks)
    losses += rank.restarts + (rank.IsAbsent() ? 1 : 0);
  return losses;
}

bool TestRecord::HasFired(int fault) const {
  return std::ranges::any_of(injections, [&](const FiredInjection& each) {
    return !each.request.is_hold && each.request.index == fault;
  });
}

bool TestRecord::AllAt(RankStage stage) const {
  return std::ranges::count(ranks, stage, &RankRecord::stage) ==
         std::ssize(ranks);
}

std::vector<RankState> StatesOf(const TestRecord& record) {
  std::vector<RankState> states;
  states.reserve(record.ranks.size());
  for (const RankRecord& rank : record.ranks) {
    states.push_back({.finished = rank.HasFinished() || rank.awaits_futures ||
                                  rank.IsAbsent(),
                      .absent = rank.IsAbsent(),
                      .status_text = StatusText(rank),
                      .barrier = rank.barrier.value_or(""),
                      .barrier_ranks = rank.barrier_ranks,
                      .barrier_thread = rank.barrier ? rank.barrier_thread : 0,
                      .stacks = rank.thread_stacks});
    if (rank.requested_stack)
      states.back().stacks[rank.pid] = *rank.requested_stack;
  }
  return states;
}

void Apply(const to_supervisor::Message& message, absl::Duration time, int rank,
           TestRecord& record) {
  if (record.stop && time > record.stop->time && !IsStack(message)) return;
  std::visit(MessageRecorder(time, rank, record), message);
}

void ApplyBarrierPassed(const std::vector<int>& ranks, TestRecord& record) {
  for (const int rank : ranks) record.ranks[rank].barrier.reset();
  const bool all_meet =
      std::ssize(ranks) +
          std::ranges::count_if(record.ranks, &RankRecord::IsAbsent) ==
      std::ssize(record.ranks);
  if (!all_meet || record.losses_at_last_meeting == record.Losses()) return;
  // A loss can send the ranks different ways until they meet again, so their
  // checks are counted afresh from there.
  record.losses_at_last_meeting = record.Losses();
  for (RankRecord& rank : record.ranks) {
    rank.checks_made.clear();
    rank.checks_left_to_others.clear();
  }
}

void ApplyEnd(const ChildEnd& end, TestRecord& record) {
  RankRecord& rank = record.ranks[end.id];
  if (end.start_error) {
    rank.error = {.message = "did not start: " + *end.start_error,
                  .time = end.time};
    return;
  }
  rank.end = end;
  if (rank.expects_death && rank.HasBegun() && !rank.HasFinished() &&
      !rank.IsAbsent() && !record.WasStopped(rank) &&
      end.status != ExitStatus::Exited(kGaveUpStatus)) {
    MarkAbsent(Absence::kDied, rank);
  }
}

bool MayRestart(const RankRecord& rank) {
  return rank.awaits_restart && rank.end && !rank.fatal_signal &&
         !rank.IsAbsent();
}

void ApplyRestart(int rank, absl::Duration time, TestRecord& record) {
  RankRecord& own = record.ranks[rank];
  static_cast<ChildProcess&>(own) = {};
  own.awaits_restart = false;
  own.step_kind = StepKind::kStartUp;
  own.step = "restarting the process";
  own.awaits_futures.reset();
  own.hung_up.reset();
  for (FiredInjection& injection : record.injections) {
    if (injection.rank == rank && !injection.end) injection.end = time;
  }
}

CallTableSnapshot ParseCalls(const std::vector<std::string>& table,
                             const TestRecord& record) {
  CallTableSnapshot calls =
      CallTableSnapshot::Parse(table, static_cast<int>(record.ranks.size()));
  const auto absent = [&](int rank) { return record.ranks[rank].IsAbsent(); };
  std::erase_if(calls.waits,
                [&](const Wait& wait) { return absent(wait.rank); });
  for (auto& [id, group] : calls.groups) {
    for (const int rank : group.ranks) {
      if (absent(rank)) group.Lose(rank);
    }
  }
  return calls;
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
