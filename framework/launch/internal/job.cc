#include "lockstep/launch/internal/job.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <iostream>
#include <numeric>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/monitor/crash_handler.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline launch {
namespace {

// After a failure, how long the others get to report what may be its cause.
constexpr absl::Duration kGrace = absl::Milliseconds(400);
constexpr absl::Duration kStackWait = absl::Milliseconds(500);
constexpr absl::Duration kTerminateWait = absl::Milliseconds(200);
constexpr absl::Duration kSymbolWait = absl::Seconds(1);

// A worker that floods us gets this many reads before the others get their
// turn. Far more than its channel can hold.
constexpr int kMessagesPerTurn = 4096;

// Above this many, the usual limit on open files may not do. Each result may
// bring back as many as the order has.
constexpr int kManyDescriptors = 128;

// For loading the program, and for exiting. Holds without a timeout too.
absl::Duration Allowance(int workers) { return absl::Seconds(120 + workers); }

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
    checker_.emplace(options.whole_world, options.timeout);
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
    Channel channel =
        OrThrow(server_->forks->StartChild(i, {}, ForkServer::Output::kOwners))
            .channel;
    channel.LimitSendTime(
        std::min(options_.timeout, Allowance(options_.workers)));
    const bool sent = channel.Send<to_worker::Message>(
                          to_worker::Welcome{i, getpid()}, table) &&
                      SendSegments<to_worker::Message>(channel, order);
    // If the worker is gone, the server will say how.
    if (!sent && errno != EPIPE && errno != ECONNRESET) {
      OrThrow(absl::ErrnoToStatus(
          errno, errno == ETOOMANYREFS
                     ? "cannot send a worker its arguments within the limit on "
                       "open files (ulimit -n)"
                     : "cannot send a worker its arguments"));
    }
    channels_.push_back(std::move(channel));
    records_.push_back({.rank = options_.first_rank + i});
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
  std::vector<int> all(options_.workers);
  std::iota(all.begin(), all.end(), 0);
  server_->forks->Signal(all, signal);
}

std::vector<SegmentList> Job::Wait() {
  if (waited_) throw std::logic_error("Wait() was called twice on one launch");
  const std::optional<LaunchError> error = Watch();
  if (!AllEnded()) {
    Kill(SIGTERM);
    ReadEventsFor(kTerminateWait, [] { return false; });
  }
  EndAll();
  waited_ = true;
  if (error) throw LaunchError(*error);
  OrThrow(problem_);
  return std::move(results_);
}

bool Job::All(absl::FunctionRef<bool(const WorkerRecord&)> holds) const {
  return std::ranges::all_of(records_, holds);
}

bool Job::AllEnded() const {
  return All([](const WorkerRecord& worker) { return worker.end.has_value(); });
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
  if (All([](const WorkerRecord& worker) { return worker.arrived; })) {
    return {start_time_, options_.timeout};
  }
  return {start_time_, std::min(options_.timeout, allowance)};
}

std::optional<LaunchError> Job::Watch() {
  const auto sound = [](const WorkerRecord& worker) {
    return !worker.Failed();
  };
  const auto returned = [](const WorkerRecord& worker) {
    return worker.returned.has_value();
  };
  bool released = false;
  // What happened before Wait() was called counts, however late that is.
  ReadEvents(Uptime());
  while (problem_.ok() && All(sound) && !AllEnded()) {
    if (All(returned) && !std::exchange(released, true)) {
      for (const Channel& channel : channels_)
        channel.Send<to_worker::Message>(to_worker::AllReturned());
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
    // They stay where they are from now on, so the verdict cannot change.
    WorkerRecords late = records_;
    Kill(kStackRequestSignal);
    ReadEventsFor(kStackWait, [&] {
      return All([](const WorkerRecord& worker) {
        return worker.raw_stack || worker.end;
      });
    });
    for (size_t i = 0; i < late.size(); ++i)
      late[i].raw_stack = records_[i].raw_stack;
    return TimedOut(late, Stacks(), limit.length);
  }
  if (All(sound)) return std::nullopt;
  ReadEventsFor(kGrace, [] { return false; });
  return FirstCause(records_, Stacks());
}

NamedStacks Job::Stacks() const {
  std::set<std::string> raw;
  for (const WorkerRecord& worker : records_) {
    if (worker.raw_stack) raw.insert(*worker.raw_stack);
  }
  return raw.empty() ? NamedStacks() : Symbolize(raw, kSymbolWait);
}

void Job::ReadEventsFor(absl::Duration limit,
                        absl::FunctionRef<bool()> enough) {
  const absl::Duration until = Uptime() + limit;
  while (problem_.ok() && !AllEnded() && !enough() && Uptime() < until) {
    ReadEvents(until);
  }
}

void Job::ReadEvents(absl::Duration until) {
  std::vector<pollfd> fds;
  fds.reserve(channels_.size() + 1);
  for (const Channel& channel : channels_) {
    fds.push_back({.fd = channel.fd(), .events = POLLIN});
  }
  fds.push_back({.fd = server_->forks->fd(), .events = POLLIN});
  if (!PollUntil(absl::MakeSpan(fds), until)) return;
  for (int i = 0; i < std::ssize(channels_); ++i) {
    if (fds[i].revents != 0) ReadMessages(i);
  }
  if (fds.back().revents != 0) ReadEnds();
}

void Job::ReadMessages(int index) {
  Channel& channel = channels_[index];
  WorkerRecord& worker = records_[index];
  for (int i = 0; i < kMessagesPerTurn && channel.open(); ++i) {
    auto received = channel.Receive<to_launcher::Message>(absl::ZeroDuration());
    if (!received.ok()) {
      if (!absl::IsOutOfRange(received.status())) {
        problem_.Update(absl::DataLossError(
            absl::StrCat("rank ", worker.rank,
                         " wrote to a file descriptor of Lockstep's")));
      }
      return channel.Close();
    }
    if (!*received) return;
    to_launcher::Message& message = (*received)->message;
    worker.Apply(message, (*received)->time);
    problem_.Update(TakeSegments(**received, results_[index]));
    if (auto* found = std::get_if<Problem>(&message);
        found != nullptr && checker_) {
      checker_->Add(worker.rank, std::move(*found));
    }
    if (auto* failure = std::get_if<TestFailure>(&message);
        failure != nullptr && linked_test_bridge != nullptr) {
      failure->message = absl::StrCat("In launched rank ", worker.rank, ":\n",
                                      failure->message);
      linked_test_bridge->Add(*failure);
    }
  }
}

void Job::ReadEnds() {
  const absl::StatusOr<std::vector<ChildEnd>> ends = server_->forks->TakeEnds();
  if (ends.ok()) {
    for (const ChildEnd& end : *ends) {
      ReadMessages(end.id);  // Its result may still be on the way.
      records_[end.id].end = end;
    }
    return;
  }
  const bool none_arrived =
      All([](const WorkerRecord& worker) { return !worker.arrived; });
  problem_.Update(absl::UnavailableError(
      none_arrived && options_.method == StartMethod::kForkServer
          ? absl::StrCat("the fork server ended before it started a worker. ",
                         kHandOverAdvice)
          : "the process that starts the workers died, and they with it"));
}

void Job::EndAll() {
  reusable_ = server_->forks->KillAll().ok();
  for (int i = 0; i < std::ssize(channels_); ++i) ReadMessages(i);
  channels_.clear();
  if (checker_) checker_->Report(records_);
}

void Job::EndUnwaited() {
  ReadEvents(Uptime());
  // One that is in its signal handler is about to end.
  const auto crashing = [](const WorkerRecord& worker) {
    return worker.fault && !worker.end;
  };
  ReadEventsFor(kGrace,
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
  const Problem problem = {
      .kind = KindOf(error->cause()),
      .sentence =
          "a launch was destroyed without Wait(), and its " + text.first,
      .notes = {text.second}};
  if (linked_test_bridge != nullptr) return linked_test_bridge->Add(problem);
  std::cerr << "lockstep: " << problem.sentence << "\n" << text.second << "\n";
}

}  // namespace lockstep::internal::inline launch
