#include "lockstep/check/internal/rank/in_flight_call.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/rank/buffer_index.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline check {
namespace {

struct Owner {
  InFlightCall* in_flight;
  const Buffer* buffer;
};

// The calls in flight of this process.
struct InFlightBuffers {
  std::mutex mutex;
  BufferIndex<Owner> read;
  BufferIndex<Owner> written;
  // These two are keyed by the call's serial.
  std::map<int64_t, InFlightCall*> unobserved;
  std::map<int64_t, InFlightCall*> with_future;
  // The kinds and sites reported so far, so that a mistake in a loop is
  // reported only once.
  std::set<std::pair<Kind, int>> reported;
  // For each group that is in both modes, the highest serial of its calls that
  // have completed.
  std::map<uint64_t, int64_t> last_completed;

  BufferIndex<Owner>& IndexFor(const Buffer& buffer) {
    return buffer.written ? written : read;
  }
};

InFlightBuffers& All() { return ProcessLocal<InFlightBuffers>(); }

// Returns the buffers that share a byte with `region`, if at least one of the
// two is written. For a `new_call`, other devices and what was delivered for it
// are ignored, and the search stops at the first buffer that has a shadow.
std::vector<InFlightCall::Conflict> Overlapping(const Region& region,
                                                bool writes,
                                                const Call* new_call) {
  std::vector<InFlightCall::Conflict> found;
  const auto add = [&](const Owner& owner) {
    if (new_call != nullptr &&
        (!owner.buffer->on_cpu || owner.in_flight->IsDeliveredFor(*new_call)))
      return false;
    auto in_flight = owner.in_flight->weak_from_this().lock();
    if (!in_flight) return false;
    found.push_back({std::move(in_flight), owner.buffer});
    return new_call != nullptr && owner.buffer->shadow != nullptr;
  };
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  if (!all.written.Find(region, add) && writes) all.read.Find(region, add);
  return found;
}

std::vector<std::shared_ptr<InFlightCall>> Listed(
    std::map<int64_t, InFlightCall*> InFlightBuffers::* which) {
  std::vector<std::shared_ptr<InFlightCall>> calls;
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  for (const auto& [serial, in_flight] : all.*which) {
    if (auto alive = in_flight->weak_from_this().lock())
      calls.push_back(std::move(alive));
  }
  return calls;
}

bool IsInPlace(const Buffer& input, const Region& output) {
  const auto fits = [&](const Region& part, const Region& whole) {
    return part.extent() > whole.extent() || part.begin() == input.own_part;
  };
  return fits(input.region, output) && fits(output, input.region);
}

constexpr char kWrote[] = "wrote to a buffer of a call in flight";
constexpr char kWaitOrCopy[] = "wait() for the call first, or give it a copy";
constexpr char kOnlyIfLazy[] =
    "this holds only for lazy groups, such as any plain ProcessGroupNCCL. An "
    "eager group runs all its calls one after another, on one stream";

}  // namespace

std::shared_ptr<InFlightCall> InFlightCall::Start(Recorder& recorder, Call call,
                                                  std::vector<Buffer> buffers,
                                                  RaceTest races) {
  auto in_flight = std::make_shared<InFlightCall>(
      recorder, std::move(call), std::move(buffers), std::move(races));
  in_flight->RequireNoOverlap();
  recorder.Post(in_flight->call_);
  for (const Buffer& buffer : in_flight->buffers_) {
    in_flight->checksums_.push_back(
        buffer.shadow != nullptr ? buffer.region.CopyTo(buffer.shadow) : 0);
  }

  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  for (const Buffer& buffer : in_flight->buffers_) {
    all.IndexFor(buffer).Add(buffer.region, {in_flight.get(), &buffer});
  }
  all.unobserved.emplace(in_flight->call_.serial, in_flight.get());
  return in_flight;
}

InFlightCall::InFlightCall(Recorder& recorder, Call call,
                           std::vector<Buffer> buffers, RaceTest races)
    : recorder_(recorder),
      call_(std::move(call)),
      buffers_(std::move(buffers)),
      races_(std::move(races)),
      start_time_(Uptime()) {}

InFlightCall::~InFlightCall() {
  if (!ended_) Abandon();
}

void InFlightCall::RequireNoOverlap() {
  std::optional<Finding> finding = FindOwnOverlap();
  for (const Buffer& buffer : buffers_) {
    // On a GPU, the stream orders the two calls, so they do not race.
    while (!finding && buffer.on_cpu) {
      const std::vector<Conflict> others =
          Overlapping(buffer.region, buffer.written, &call_);
      const auto first = std::ranges::find_if(others, [](const Conflict& each) {
        return each.in_flight->RacesWithUseOf(*each.buffer);
      });
      if (first == others.end()) break;
      InFlightCall& other = *first->in_flight;
      const bool only_if_lazy =
          other.HasEndedIfEager() ||
          (other.in_both_modes_ && other.call_.group == call_.group &&
           other.call_.stream != call_.stream);
      if (other.dropped_) {
        other.ReportUnwaited({recorder_.RowOf(call_)}, only_if_lazy);
        continue;
      }
      finding = {
          .kind = Kind::kBufferRace,
          .sentence =
              "gave a call a buffer that overlaps one in flight, and "
              "one of the two calls writes it",
          .rows = {other.RowInFlight()},
          .notes = {
              other.call_.batched && call_.batched
                  ? "the calls of a batch run together, so give each its own "
                    "buffer, or wait() for an earlier batch"
                  : "wait() for the first call before making the second"}};
      if (only_if_lazy) finding->notes.emplace_back(kOnlyIfLazy);
    }
  }
  if (!finding) return;
  finding->rows.push_back(recorder_.RowOf(call_));
  recorder_.Refuse(call_, *std::move(finding));
}

std::optional<Finding> InFlightCall::FindOwnOverlap() const {
  if (buffers_.size() < 2) return std::nullopt;
  BufferIndex<const Region*> outputs;
  for (const Buffer& buffer : buffers_) {
    if (!buffer.written || buffer.shadow == nullptr) continue;
    if (outputs.Find(buffer.region, [](const Region*) { return true; })) {
      return Finding{.kind = Kind::kBufferRace,
                     .sentence = "gave a call outputs that overlap each other",
                     .notes = {"copies of an at::Tensor share its memory"}};
    }
    outputs.Add(buffer.region, &buffer.region);
  }
  for (const Buffer& buffer : buffers_) {
    const auto is_wrong = [&](const Region* output) {
      return !IsInPlace(buffer, *output);
    };
    if (!buffer.written && outputs.Find(buffer.region, is_wrong)) {
      return Finding{
          .kind = Kind::kBufferRace,
          .sentence = "gave a call an input that overlaps its output",
          .notes = {"only a gather or a scatter works in place, on the rank's "
                    "own part"}};
    }
  }
  return std::nullopt;
}

bool InFlightCall::RacesWithUseOf(const Buffer& buffer) const {
  return buffer.shadow != nullptr || races_();
}

bool InFlightCall::Allowed(Kind kind) const {
  return Has(call_.allowed | AllowedNow(), kind);
}

void InFlightCall::Observe() {
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
}

void InFlightCall::ObserveByFuture() {
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
  if (watched_) all.with_future.emplace(call_.serial, this);
}

bool InFlightCall::observed() const {
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  return !all.unobserved.contains(call_.serial);
}

void InFlightCall::Abandon() {
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
  all.with_future.erase(call_.serial);
  if (!watched_.exchange(false)) return;
  for (const Buffer& buffer : buffers_)
    all.IndexFor(buffer).Remove(buffer.region);
}

void InFlightCall::AbandonFutures(
    absl::FunctionRef<bool(const Call&)> affected) {
  for (const std::shared_ptr<InFlightCall>& in_flight :
       Listed(&InFlightBuffers::with_future)) {
    if (!affected(in_flight->call_)) continue;
    in_flight->Abandon();
    in_flight->recorder_.AllowUnanswered(in_flight->call_);
  }
}

bool InFlightCall::HasChanged(size_t buffer) const {
  const Buffer& own = buffers_[buffer];
  return own.shadow != nullptr &&
         (own.moved() || own.region.Checksum() != checksums_[buffer]);
}

bool InFlightCall::CopyOutputsBack() {
  // An input may lie in an output, so the inputs are checked first.
  bool changed = false;
  for (size_t i = 0; i < buffers_.size(); ++i)
    changed = changed || (!buffers_[i].written && HasChanged(i));

  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    if (!buffer.written || buffer.shadow == nullptr) continue;
    // If the program gave up on the call and reused the buffer, the late result
    // must not overwrite it.
    if (buffer.moved() || (!watched_ && HasChanged(i)) ||
        buffer.region.CopyFrom(buffer.shadow) != checksums_[i]) {
      changed = true;
    }
  }
  return changed;
}

bool InFlightCall::End(bool succeeded) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return false;
  AddToJournal({.type = succeeded ? JournalEntry::kEnd : JournalEntry::kGivenUp,
                .id = call_.serial});
  if (succeeded && !delivered_ && CopyOutputsBack() && watched_) ReportWrite();
  Abandon();
  ended_ = true;
  if (succeeded && in_both_modes_) {
    InFlightBuffers& all = All();
    const std::scoped_lock all_lock(all.mutex);
    int64_t& last = all.last_completed[call_.group];
    last = std::max(last, call_.serial);
  }
  return true;
}

bool InFlightCall::HasEndedIfEager() const {
  InFlightBuffers& all = All();
  const std::scoped_lock lock(all.mutex);
  return in_both_modes_ && all.last_completed[call_.group] > call_.serial;
}

void InFlightCall::DeliverEarly() {
  const std::scoped_lock lock(mutex_);
  if (ended_ || delivered_.exchange(true)) return;
  if (CopyOutputsBack() && watched_) ReportWrite();
}

bool InFlightCall::Complete() { return End(/*succeeded=*/true); }

bool InFlightCall::Fail() {
  if (!End(/*succeeded=*/false)) return false;
  recorder_.Withdraw(call_);
  return true;
}

void InFlightCall::Drop(bool may_complete_it) {
  dropped_ = true;
  {
    // A write may have caused the exception that now drops the work.
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < buffers_.size() && watched_ && !delivered_; ++i) {
      if (HasChanged(i)) {
        ReportWrite();
        Abandon();
      }
    }
  }
  if (!may_complete_it && !observed()) ReportUnwaited({});
}

std::vector<InFlightCall::Conflict> InFlightCall::ConflictsWith(
    const Region& region, bool writes) {
  std::vector<Conflict> found =
      Overlapping(region, writes, /*new_call=*/nullptr);
  std::erase_if(found, [&](const Conflict& each) {
    InFlightCall& in_flight = *each.in_flight;
    if (!in_flight.Allowed(Kind::kBufferRace))
      return !in_flight.RacesWithUseOf(*each.buffer);
    if (writes) in_flight.had_allowed_write_ = true;
    return true;
  });
  return found;
}

Row InFlightCall::RowInFlight() const {
  Row row = recorder_.RowOf(call_);
  row.action += ", in flight";
  return row;
}

void InFlightCall::ReportOnce(const Finding& finding) {
  if (Allowed(finding.kind)) return;
  {
    InFlightBuffers& all = All();
    const std::scoped_lock lock(all.mutex);
    if (!all.reported.emplace(finding.kind, call_.site).second) return;
  }
  recorder_.Report(finding);
}

void InFlightCall::ReportUse(std::string_view name, std::string_view argument,
                             bool writes) {
  const auto stack = std::make_unique_for_overwrite<RawStack>();
  stack->Capture();
  Row row{.rank = call_.rank,
          .action = std::string(name),
          .arguments = std::string(argument),
          .raw_stack = std::string(stack->text())};
  if (dropped_) return ReportUnwaited({std::move(row)}, HasEndedIfEager());
  Finding finding = {
      .kind = Kind::kBufferRace,
      .sentence = writes ? kWrote : "read an output of a call in flight",
      .rows = {RowInFlight(), std::move(row)},
      .notes = {call_.batched
                    ? "wait() for the work that endCoalescing() returns first"
                : writes ? kWaitOrCopy
                         : "wait() for the call, or for its future, "
                           "before its result is used"}};
  if (HasEndedIfEager()) finding.notes.emplace_back(kOnlyIfLazy);
  ReportOnce(finding);
}

void InFlightCall::ReportWrite() {
  if (had_allowed_write_) return;
  Finding finding{.kind = Kind::kBufferRace,
                  .sentence = kWrote,
                  .rows = {recorder_.RowOf(call_)},
                  .notes = {kWaitOrCopy},
                  .age_ns = absl::ToInt64Nanoseconds(Uptime() - start_time_)};
  // A checksum does not tell when the write was made.
  if (HasEndedIfEager()) {
    finding.notes.push_back(
        std::string("if the write came after a wait for a later call, ") +
        kOnlyIfLazy);
  }
  ReportOnce(finding);
}

void InFlightCall::ReportUnwaited(std::vector<Row> use, bool only_if_lazy) {
  Abandon();
  use.insert(use.begin(), recorder_.RowOf(call_));
  Finding finding = {
      .kind = Kind::kUnwaitedWork,
      .sentence =
          dropped_ ? "dropped the work of a call without having observed its "
                     "completion"
                   : "finished without having observed a call's completion",
      .rows = std::move(use),
      .notes = {"keep the work, and wait() for it before the buffers are "
                "used again"}};
  if (only_if_lazy) finding.notes.emplace_back(kOnlyIfLazy);
  ReportOnce(finding);
}

void InFlightCall::ReportUnobserved() {
  for (const std::shared_ptr<InFlightCall>& in_flight :
       Listed(&InFlightBuffers::unobserved))
    in_flight->ReportUnwaited({});
}

}  // namespace lockstep::internal::inline check
