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
#include "lockstep/internal/base/fd.h"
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

// The program has got the error of a call.
struct Receipt {
  int64_t serial;
  uint64_t group;
  bool from_a_peer;
  absl::Duration time;  // An Uptime().
};

struct Ledger {
  std::mutex mutex;
  std::map<int64_t, Failure> unreceived;  // By serial.
  // The calls of a batch share one exception.
  std::set<std::pair<uintptr_t, int64_t>> serials_by_exception;
  std::vector<Receipt> receipts;
  // When the program last received any error, also that of a refused call.
  absl::Duration last_receipt = -absl::InfiniteDuration();
};

// An exception_ptr is a pointer, but it has no order and no hash.
uintptr_t AddressOf(const std::exception_ptr& exception) {
  uintptr_t address = 0;
  static_assert(sizeof(exception) == sizeof(address));
  std::memcpy(&address, static_cast<const void*>(&exception), sizeof(address));
  return address;
}

void Erase(int64_t serial, Ledger& ledger) {
  if (const auto entry = ledger.unreceived.extract(serial)) {
    ledger.serials_by_exception.erase(
        {AddressOf(entry.mapped().error.exception), serial});
  }
}

void NoteReceipt(const Call& call, bool from_a_peer, const Recorder& recorder,
                 Ledger& ledger) {
  ledger.last_receipt = Uptime();
  ledger.receipts.push_back(
      {call.serial, call.group, from_a_peer, ledger.last_receipt});
  if (!from_a_peer) return;
  // A planned death reaches all groups, and a timeout only its own.
  InFlightCall::AbandonFutures([&](const Call& other) {
    return recorder.plans_faults() || other.group == call.group;
  });
}

// Notes the receipt of all errors that have this exception.
void NoteReceipts(const std::exception_ptr& exception, Ledger& ledger) {
  const uintptr_t address = AddressOf(exception);
  while (exception) {
    const auto found = ledger.serials_by_exception.lower_bound({address, 0});
    if (found == ledger.serials_by_exception.end() || found->first != address)
      return;
    const Failure& failure = ledger.unreceived.at(found->second);
    NoteReceipt(failure.call, failure.error.from_a_peer, *failure.recorder,
                ledger);
    Erase(found->second, ledger);
  }
}

void NoteThrown(const std::exception_ptr& exception) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  NoteReceipts(exception, ledger);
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

Problem Describe(const Failure& failure) {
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

void NoteCallError(const InFlightCall& flight, CallError error) {
  const int64_t serial = flight.call().serial;
  Failure failure{&flight.recorder(), flight.call(), std::move(error),
                  flight.start_time(), Uptime()};
  failure.call.allowed |= AllowedNow();

  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  ledger.serials_by_exception.emplace(AddressOf(failure.error.exception),
                                      serial);
  ledger.unreceived.emplace(serial, std::move(failure));
}

void NoteFutureUnattended(const InFlightCall& flight) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  const auto found = ledger.unreceived.find(flight.call().serial);
  if (found != ledger.unreceived.end()) found->second.unattended = true;
}

void NoteErrorReceived(const InFlightCall& flight, const CallError& error) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  Erase(flight.call().serial, ledger);
  NoteReceipt(flight.call(), error.from_a_peer, flight.recorder(), ledger);
  NoteReceipts(error.exception, ledger);
}

void NoteCallRefused() {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  ledger.last_receipt = Uptime();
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
  // A callback of LibTorch's, as in collectAll(), throws only to write a log.
  if (!IsInLibTorch(thrower)) in_callbacks->thrown_.push_back(exception);
}

void NoteCapture(const std::exception_ptr& exception) {
  if (in_callbacks == nullptr) return;
  std::vector<std::exception_ptr>& thrown = in_callbacks->thrown_;
  if (!thrown.empty() && thrown.back() == exception) thrown.pop_back();
}

bool ReceivedErrorSince(const InFlightCall& flight) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  return ledger.last_receipt >= flight.start_time();
}

void ForgetCallError(const InFlightCall& flight) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  Erase(flight.call().serial, ledger);
}

void ReportUnreceivedErrors() {
  auto& ledger = ProcessLocal<Ledger>();
  std::unique_lock lock(ledger.mutex);
  const auto failures = std::exchange(ledger.unreceived, {});
  ledger.serials_by_exception.clear();
  const std::vector<Receipt> receipts = std::exchange(ledger.receipts, {});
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
