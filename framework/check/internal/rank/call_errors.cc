#include "lockstep/check/internal/rank/call_errors.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline check {
namespace {

constexpr size_t kMaxMessageBytes = 1000;

thread_local int unseen_rethrows = 0;
thread_local InCallbacks* in_callbacks = nullptr;

struct Failure {
  Recorder* recorder;
  Call call;
  CallError error;
  // These are values of Uptime().
  absl::Duration start_time;
  absl::Duration time;
  bool unattended = false;
};

// Notes that the program has received the error of a call.
struct Receipt {
  int64_t serial;
  uint64_t group;
  bool from_a_peer;
  absl::Duration time;  // An Uptime().
};

struct CallErrors {
  std::mutex mutex;
  std::map<int64_t, Failure> unreceived;  // By serial.
  // The calls of a batch share one exception.
  std::set<std::pair<uintptr_t, int64_t>> serials_by_exception;
  std::vector<Receipt> receipts;
  // When the program last received any error, including that of a refused call.
  absl::Duration last_receipt = -absl::InfiniteDuration();
};

// An exception_ptr is a pointer, but it has no order and no hash.
uintptr_t AddressOf(const std::exception_ptr& exception) {
  uintptr_t address = 0;
  static_assert(sizeof(exception) == sizeof(address));
  std::memcpy(&address, static_cast<const void*>(&exception), sizeof(address));
  return address;
}

void Erase(int64_t serial, CallErrors& errors) {
  if (const auto entry = errors.unreceived.extract(serial)) {
    errors.serials_by_exception.erase(
        {AddressOf(entry.mapped().error.exception), serial});
  }
}

void NoteReceipt(const Call& call, bool from_a_peer, const Recorder& recorder,
                 CallErrors& errors) {
  errors.last_receipt = Uptime();
  errors.receipts.push_back(
      {call.serial, call.group, from_a_peer, errors.last_receipt});
  if (!from_a_peer) return;
  // An injected death affects all groups, but a timeout only the call's own.
  InFlightCall::AbandonFutures([&](const Call& other) {
    return recorder.plans_faults() || other.group == call.group;
  });
}

// Notes the receipt of all errors that have this exception.
void NoteReceipts(const std::exception_ptr& exception, CallErrors& errors) {
  const uintptr_t address = AddressOf(exception);
  while (exception) {
    const auto found = errors.serials_by_exception.lower_bound({address, 0});
    if (found == errors.serials_by_exception.end() || found->first != address)
      return;
    const Failure& failure = errors.unreceived.at(found->second);
    NoteReceipt(failure.call, failure.error.from_a_peer, *failure.recorder,
                errors);
    Erase(found->second, errors);
  }
}

void NoteThrown(const std::exception_ptr& exception) {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  NoteReceipts(exception, errors);
}

bool IsInLibTorch(const void* code) {
  Dl_info info;
  return dladdr(code, &info) != 0 &&
         absl::EndsWith(info.dli_fname, "/libtorch_cpu.so");
}

bool IsExplained(const Failure& failure, const std::vector<Receipt>& receipts) {
  const Call& call = failure.call;
  // A test that allows one of these has said that the call may go wrong.
  if (Has(call.allowed, Kind::kException) ||
      Has(call.allowed, Kind::kUnwaitedWork) ||
      Has(call.allowed, Kind::kCollectiveMismatch)) {
    return true;
  }
  const bool from_a_peer = failure.error.from_a_peer;
  if (from_a_peer &&
      (Has(call.allowed, Kind::kDeadlock) || failure.recorder->plans_faults() ||
       failure.recorder->WasAborted(call.group))) {
    return true;
  }
  return std::ranges::any_of(receipts, [&](const Receipt& receipt) {
    const bool same_cause =
        from_a_peer && receipt.from_a_peer && receipt.group == call.group;
    const bool unwound = failure.unattended && receipt.serial < call.serial;
    return receipt.time >= failure.start_time && (same_cause || unwound);
  });
}

Finding Describe(const Failure& failure) {
  return {
      .kind = Kind::kException,
      .sentence = "never received the error of a call that failed",
      .rows = {failure.recorder->RowOf(failure.call)},
      .notes = {"the error: " +
                    CutMiddle(failure.error.message, kMaxMessageBytes),
                "Future::wait() and Work::isCompleted() do not throw: use the "
                "future's waitAndThrow(), or the work's wait()",
                "Lockstep cannot see a look at a future's hasError(). If the "
                "test relies on one, make the call under "
                "lockstep::Allow(lockstep::FailureKind::kException)"},
      .age_ns = absl::ToInt64Nanoseconds(Uptime() - failure.time)};
}

}  // namespace

void NoteCallError(const InFlightCall& in_flight, CallError error) {
  const int64_t serial = in_flight.call().serial;
  Failure failure{&in_flight.recorder(), in_flight.call(), std::move(error),
                  in_flight.start_time(), Uptime()};
  failure.call.allowed |= AllowedNow();

  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  errors.serials_by_exception.emplace(AddressOf(failure.error.exception),
                                      serial);
  errors.unreceived.emplace(serial, std::move(failure));
}

void NoteFutureUnattended(const InFlightCall& in_flight) {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  const auto found = errors.unreceived.find(in_flight.call().serial);
  if (found != errors.unreceived.end()) found->second.unattended = true;
}

void NoteErrorReceived(const InFlightCall& in_flight, const CallError& error) {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  Erase(in_flight.call().serial, errors);
  NoteReceipt(in_flight.call(), error.from_a_peer, in_flight.recorder(),
              errors);
  NoteReceipts(error.exception, errors);
}

void NoteCallRefused() {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  errors.last_receipt = Uptime();
}

UnseenRethrow::UnseenRethrow() { ++unseen_rethrows; }
UnseenRethrow::~UnseenRethrow() { --unseen_rethrows; }

InCallbacks::InCallbacks() : outer_(std::exchange(in_callbacks, this)) {}

InCallbacks::~InCallbacks() {
  in_callbacks = outer_;
  std::ranges::for_each(thrown_, NoteThrown);
}

void NoteRethrow(const std::exception_ptr& exception, const void* thrower) {
  if (ActiveRecorder() == nullptr || unseen_rethrows > 0) return;
  if (in_callbacks == nullptr) return NoteThrown(exception);
  // LibTorch's own callbacks, as in collectAll(), rethrow only to log the
  // error.
  if (!IsInLibTorch(thrower)) in_callbacks->thrown_.push_back(exception);
}

void NoteCapture(const std::exception_ptr& exception) {
  if (in_callbacks == nullptr) return;
  std::vector<std::exception_ptr>& thrown = in_callbacks->thrown_;
  if (!thrown.empty() && thrown.back() == exception) thrown.pop_back();
}

bool ReceivedErrorSince(const InFlightCall& in_flight) {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  return errors.last_receipt >= in_flight.start_time();
}

void ForgetCallError(const InFlightCall& in_flight) {
  auto& errors = ProcessLocal<CallErrors>();
  const std::scoped_lock lock(errors.mutex);
  Erase(in_flight.call().serial, errors);
}

void ReportUnreceivedErrors() {
  auto& errors = ProcessLocal<CallErrors>();
  std::unique_lock lock(errors.mutex);
  const auto failures = std::exchange(errors.unreceived, {});
  errors.serials_by_exception.clear();
  const std::vector<Receipt> receipts = std::exchange(errors.receipts, {});
  lock.unlock();

  std::set<int> sites;
  for (const auto& [serial, failure] : failures) {
    if (!IsExplained(failure, receipts) &&
        sites.insert(failure.call.site).second) {
      failure.recorder->Report(Describe(failure));
    }
  }
}

}  // namespace lockstep::internal::inline check
