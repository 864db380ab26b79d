#include "lockstep/launch/internal/job.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <iostream>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/base/already_reported.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline launch {
namespace {

// With more file descriptors than this, the usual limit on open files may be
// too low, because each result may bring back as many as the order has.
constexpr int kManyDescriptors = 128;

// Returns the time that workers get to load the program, and again to exit. It
// applies even to a launch without a timeout.
absl::Duration Allowance(int workers) { return absl::Seconds(120 + workers); }

// The error of a launch in which the checker has already failed the test.
class ReportedLaunchError : public LaunchError, public AlreadyReported {
 public:
  explicit ReportedLaunchError(const LaunchError& error) : LaunchError(error) {}
};

Kind KindOf(LaunchError::Cause cause) {
  switch (cause) {
    case LaunchError::Cause::kException:
      return Kind::kException;
    case LaunchError::Cause::kCrash:
      return Kind::kCrash;
    case LaunchError::Cause::kExit:
      return Kind::kEarlyExit;
    case LaunchError::Cause::kAssertion:
      return Kind::kAssertion;
    default:
      return Kind::kError;
  }
}

}  // namespace

Job::Job(const Options& options, WorkerMain worker_main)
    : options_(options),
      server_(OrThrow(AcquireServer(options.method, worker_main))),
      dir_(OrThrow(PrivateDir::MakeIn(server_->dir.path()))) {
  if (linked_test_bridge != nullptr && linked_test_bridge->ChecksCalls())
    checker_.emplace(options.workers, options.whole_world, options.timeout);
}

Job::~Job() {
  if (!waited_) EndUnwaited();
  if (reusable_) ReleaseServer(options_.method, std::move(server_));
}

int Job::ReservePort() {
  return port_.emplace(OrThrow(ReservedPort::Reserve())).number();
}

void Job::Start(const SegmentList& order) {
  if (options_.workers * std::ssize(order) > kManyDescriptors)
    RaiseOpenFileLimit();
  start_time_ = Uptime();
  results_.resize(options_.workers);
  std::vector<int> table;
  if (checker_) table.push_back(checker_->table_file().get());
  for (int i = 0; i < options_.workers; ++i) {
    Channel& channel =
        connections_.Add(i, OrThrow(server_->forks->StartChild(
                                i, {}, ForkServer::Output::kOwners)));
    records_.push_back({.rank = options_.first_rank + i});
    channel.LimitSendTime(
        std::min(options_.timeout, Allowance(options_.workers)));
    const bool sent = channel.Send<to_worker::Message>(
                          to_worker::Welcome{i, getpid()}, table) &&
                      SendSegments<to_worker::Message>(channel, order);
    // If the worker is gone, the fork server will report how.
    if (!sent && errno != EPIPE && errno != ECONNRESET) {
      OrThrow(absl::ErrnoToStatus(
          errno, errno == ETOOMANYREFS
                     ? "cannot send a worker its arguments within the limit on "
                       "open files (ulimit -n)"
                     : "cannot send a worker its arguments"));
    }
  }
}

void Job::Kill(int signal) {
  if (signal < 0 || signal >= NSIG) {
    throw std::invalid_argument(absl::StrCat("there is no signal ", signal));
  }
  int64_t never = INT64_MAX;
  if (signal != 0) {
    first_signal_ns_.compare_exchange_strong(
        never, absl::ToInt64Nanoseconds(Uptime()));
  }
  server_->forks->Signal(AllRanks(options_.workers), signal);
}

std::vector<SegmentList> Job::Wait() {
  if (waited_) throw std::logic_error("Wait() was called twice on one launch");
  const std::optional<LaunchError> error = Watch();
  if (!AllEnded()) Terminate();
  EndAll();
  waited_ = true;
  if (error && WasReported(*error)) throw ReportedLaunchError(*error);
  if (error) throw LaunchError(*error);
  OrThrow(error_);
  return std::move(results_);
}

bool Job::WasReported(const LaunchError& error) const {
  if (!checker_) return false;
  // As in a rank, whatever follows a refusal is its consequence.
  const WorkerRecord& worker = records_[error.rank() - options_.first_rank];
  return checker_->found_deadlock() || worker.refused ||
         (error.cause() == LaunchError::Cause::kException && worker.exception &&
          worker.exception->thrown.already_reported);
}

bool Job::AllEnded() const {
  return std::ranges::all_of(records_, &WorkerRecord::HasEnded);
}

Job::Limit Job::NextLimit() const {
  const absl::Duration allowance = Allowance(options_.workers);
  absl::Duration last_return = start_time_;
  for (const WorkerRecord& worker : records_) {
    last_return = std::max(last_return,
                           worker.returned.value_or(absl::InfiniteDuration()));
  }
  if (last_return != absl::InfiniteDuration()) {
    return {last_return, std::clamp(options_.timeout, 3 * kLinger, allowance)};
  }
  if (std::ranges::all_of(records_, &WorkerRecord::HasStarted)) {
    return {start_time_, options_.timeout};
  }
  return {start_time_, std::min(options_.timeout, allowance)};
}

std::optional<LaunchError> Job::Watch() {
  const auto sound = [&] {
    return std::ranges::none_of(records_, &WorkerRecord::Failed);
  };
  bool released = false;
  // What happened before Wait() was called counts, however late that is.
  ReadEvents(Uptime());
  while (error_.ok() && sound() && !AllEnded()) {
    if (std::ranges::all_of(records_, &WorkerRecord::HasReturned) &&
        !std::exchange(released, true)) {
      for (int i = 0; i < options_.workers; ++i)
        connections_.channel(i).Send<to_worker::Message>(
            to_worker::AllReturned());
    }
    const Limit limit = NextLimit();
    if (absl::Duration until = limit.since + limit.length; Uptime() < until) {
      if (checker_) {
        if (auto deadlock = checker_->Look(records_)) return deadlock;
        until = std::min(until, checker_->next_look());
      }
      ReadEvents(until);
      continue;
    }
    // The error describes the workers as they were at the deadline.
    WorkerRecords late = records_;
    RequestStacks([&] {
      return std::ranges::all_of(records_, [](const WorkerRecord& worker) {
        return worker.RawStack() || worker.end;
      });
    });
    for (size_t i = 0; i < late.size(); ++i)
      late[i].requested_stack = records_[i].RawStack();
    return TimedOut(late, Stacks(), limit.length);
  }
  if (sound()) return std::nullopt;
  ReadEventsFor(kGracePeriod, [] { return false; });
  return FirstCause(records_, Stacks());
}

NamedStacks Job::Stacks() const {
  std::set<std::string> raw;
  for (const WorkerRecord& worker : records_) {
    if (const auto stack = worker.RawStack()) raw.insert(*stack);
  }
  return raw.empty() ? NamedStacks() : Symbolize(raw, kSymbolizeLimit);
}

void Job::ReadEvents(absl::Duration until) {
  connections_.Await(*server_->forks, {}, until, *this);
}

void Job::OnMessage(int index, Received<to_launcher::Message> received) {
  WorkerRecord& worker = records_[index];
  worker.Apply(received.message, received.time);
  error_.Update(TakeSegments(received, results_[index]));
  if (auto* found = std::get_if<Finding>(&received.message);
      found != nullptr && checker_) {
    worker.refused = worker.refused || found->refusal;
    checker_->Add(worker.rank, std::move(*found));
  }
  if (const auto* event = std::get_if<NcclEvent>(&received.message);
      event != nullptr && checker_) {
    checker_->Add(index, *event);
  }
  if (auto* failure = std::get_if<TestFailure>(&received.message);
      failure != nullptr && linked_test_bridge != nullptr) {
    failure->message =
        absl::StrCat("In launched rank ", worker.rank, ":\n", failure->message);
    linked_test_bridge->Add(*failure);
  }
}

void Job::OnChannelClosed(int index, const absl::Status& error) {
  if (error.ok()) return;
  error_.Update(absl::DataLossError(
      absl::StrCat("rank ", records_[index].rank,
                   " wrote to a file descriptor of Lockstep's")));
}

void Job::OnServerLost(const absl::Status& /*error*/) {
  const bool none_started =
      std::ranges::none_of(records_, &WorkerRecord::HasStarted);
  error_.Update(absl::UnavailableError(
      none_started && options_.method == StartMethod::kForkServer
          ? absl::StrCat("the fork server ended before it started a worker. ",
                         kHandOverAdvice)
          : "the process that starts the workers died, and they with it"));
}

void Job::EndAll() {
  reusable_ = server_->forks->KillAll().ok();
  connections_.ReadAll(*this);
  connections_ = {};
  if (checker_) checker_->Report(records_);
}

void Job::EndUnwaited() {
  ReadEvents(Uptime());
  // A worker that is in its signal handler is about to end.
  const auto crashing = [](const WorkerRecord& worker) {
    return worker.fatal_signal && !worker.end;
  };
  ReadEventsFor(kGracePeriod,
                [&] { return std::ranges::none_of(records_, crashing); });
  std::optional<LaunchError> error;
  // What fails after a Kill() is the caller's own doing.
  if (std::ranges::any_of(records_, [&](const WorkerRecord& worker) {
        return worker.FailedBefore(absl::Nanoseconds(first_signal_ns_.load()));
      })) {
    error = FirstCause(records_, Stacks());
  }
  EndAll();
  if (!error) return;

  const std::pair<std::string, std::string> text =
      absl::StrSplit(error->what(), absl::MaxSplits('\n', 1));
  const Finding finding = {
      .kind = KindOf(error->cause()),
      .sentence =
          "a launch was destroyed without Wait(), and its " + text.first,
      .notes = {text.second}};
  if (linked_test_bridge != nullptr) return linked_test_bridge->Add(finding);
  std::cerr << "lockstep: " << finding.sentence << "\n" << text.second << "\n";
}

}  // namespace lockstep::internal::inline launch
