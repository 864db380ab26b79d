#include "lockstep/check/call_errors.h"

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "lockstep/check/scopes.h"
#include "lockstep/process/fd.h"
#include "lockstep/process/process_local.h"
#include "lockstep/process/text.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxMessageBytes = 1000;

thread_local int unseen_rethrows = 0;

struct Failure {
  Recorder* recorder;
  Call call;
  CallError error;
  // These are values of Uptime().
  absl::Duration start_time;
  absl::Duration time;
};

struct Ledger {
  std::mutex mutex;
  std::map<int64_t, Failure> unreceived;  // By serial.
  // The calls of a batch share one exception.
  std::set<std::pair<uintptr_t, int64_t>> serials_by_exception;
  // When the program last received any error, and one from a peer.
  absl::Duration last_receipt = -absl::InfiniteDuration();
  absl::Duration last_receipt_from_a_peer = -absl::InfiniteDuration();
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

void NoteReceipt(bool from_a_peer, Ledger& ledger) {
  ledger.last_receipt = Uptime();
  if (!from_a_peer) return;
  ledger.last_receipt_from_a_peer = ledger.last_receipt;
  Flight::AbandonFutures();
}

// A test that allows one of these has said that the call may go wrong.
bool MayFail(KindSet allowed) {
  return Has(allowed, Kind::kException) || Has(allowed, Kind::kUnwaitedWork) ||
         Has(allowed, Kind::kCollectiveMismatch) ||
         Has(allowed, Kind::kDeadlock);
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

void NoteCallError(const Flight& flight, CallError error) {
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

void NoteErrorReceived(const Flight* flight, bool from_a_peer) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  if (flight != nullptr) Erase(flight->call().serial, ledger);
  NoteReceipt(from_a_peer, ledger);
}

UnseenRethrow::UnseenRethrow() { ++unseen_rethrows; }
UnseenRethrow::~UnseenRethrow() { --unseen_rethrows; }

void NoteRethrow(const std::exception_ptr& exception) {
  if (ActiveRecorder() == nullptr || unseen_rethrows > 0) return;
  const uintptr_t address = AddressOf(exception);
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  while (true) {
    const auto found = ledger.serials_by_exception.lower_bound({address, 0});
    if (found == ledger.serials_by_exception.end() || found->first != address)
      return;
    NoteReceipt(ledger.unreceived.at(found->second).error.from_a_peer, ledger);
    Erase(found->second, ledger);
  }
}

bool ReceivedErrorSince(const Flight& flight) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  return ledger.last_receipt >= flight.start_time();
}

void ForgetCallError(const Flight& flight) {
  auto& ledger = ProcessLocal<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  Erase(flight.call().serial, ledger);
}

void ReportUnreceivedErrors() {
  auto& ledger = ProcessLocal<Ledger>();
  std::unique_lock lock(ledger.mutex);
  const auto failures = std::exchange(ledger.unreceived, {});
  ledger.serials_by_exception.clear();
  const absl::Duration told_of_a_peer = ledger.last_receipt_from_a_peer;
  lock.unlock();

  std::set<int> sites;
  for (const auto& [serial, failure] : failures) {
    Recorder& recorder = *failure.recorder;
    const bool explained =
        MayFail(failure.call.allowed) ||
        (failure.error.from_a_peer &&
         (told_of_a_peer >= failure.start_time || recorder.plans_faults() ||
          recorder.WasAborted(failure.call.group)));
    if (!explained && sites.insert(failure.call.site).second)
      recorder.Report(Describe(failure));
  }
}

}  // namespace lockstep::internal
