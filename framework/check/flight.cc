#include "lockstep/check/flight.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "lockstep/check/buffer_index.h"
#include "lockstep/check/journal.h"
#include "lockstep/check/scopes.h"
#include "lockstep/process/fd.h"
#include "lockstep/process/process_local.h"
#include "lockstep/process/raw_stack.h"

namespace lockstep::internal {
namespace {

struct Owner {
  Flight* flight;
  const Buffer* buffer;
};

// The calls in flight of this process.
struct Flights {
  std::mutex mutex;
  BufferIndex<Owner> read;
  BufferIndex<Owner> written;
  // By serial.
  std::map<int64_t, Flight*> unobserved;
  std::map<int64_t, Flight*> with_future;
  // Kind and site. A mistake in a loop is reported once.
  std::set<std::pair<Kind, int>> reported;

  BufferIndex<Owner>& IndexFor(const Buffer& buffer) {
    return buffer.written ? written : read;
  }
};

Flights& All() { return ProcessLocal<Flights>(); }

// The buffers that share a byte with `region`, where it or they are written.
// With `cpu_only`, the search ends at the first that has a shadow.
std::vector<Flight::Conflict> Overlapping(const Region& region, bool writes,
                                          bool cpu_only) {
  std::vector<Flight::Conflict> found;
  const auto add = [&](const Owner& owner) {
    if (cpu_only && !owner.buffer->on_cpu) return false;
    auto flight = owner.flight->weak_from_this().lock();
    if (!flight) return false;
    found.push_back({std::move(flight), owner.buffer});
    return cpu_only && owner.buffer->shadow != nullptr;
  };
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  if (!all.written.Find(region, add) && writes) all.read.Find(region, add);
  return found;
}

std::vector<std::shared_ptr<Flight>> Listed(
    std::map<int64_t, Flight*> Flights::* which) {
  std::vector<std::shared_ptr<Flight>> flights;
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  for (const auto& [serial, flight] : all.*which) {
    if (auto alive = flight->weak_from_this().lock())
      flights.push_back(std::move(alive));
  }
  return flights;
}

bool IsInPlace(const Buffer& input, const Region& output) {
  const auto fits = [&](const Region& part, const Region& whole) {
    return part.extent() > whole.extent() || part.begin() == input.own_part;
  };
  return fits(input.region, output) && fits(output, input.region);
}

constexpr char kWrote[] = "wrote to a buffer of a call in flight";
constexpr char kWaitOrCopy[] = "wait() for the call first, or give it a copy";

}  // namespace

std::shared_ptr<Flight> Flight::Start(Recorder& recorder, Call call,
                                      std::vector<Buffer> buffers,
                                      RaceTest races) {
  auto flight = std::make_shared<Flight>(recorder, std::move(call),
                                         std::move(buffers), std::move(races));
  flight->RequireApart();
  recorder.Post(flight->call_);
  for (const Buffer& buffer : flight->buffers_) {
    flight->checksums_.push_back(
        buffer.shadow != nullptr ? buffer.region.CopyTo(buffer.shadow) : 0);
  }

  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  for (const Buffer& buffer : flight->buffers_) {
    all.IndexFor(buffer).Add(buffer.region, {flight.get(), &buffer});
  }
  all.unobserved.emplace(flight->call_.serial, flight.get());
  return flight;
}

Flight::Flight(Recorder& recorder, Call call, std::vector<Buffer> buffers,
               RaceTest races)
    : recorder_(recorder),
      call_(std::move(call)),
      buffers_(std::move(buffers)),
      races_(std::move(races)),
      start_time_(Uptime()) {}

Flight::~Flight() {
  if (!ended_) Abandon();
}

void Flight::RequireApart() {
  std::optional<Problem> problem = FindOwnOverlap();
  for (const Buffer& buffer : buffers_) {
    // On a GPU, a stream puts two calls in order.
    while (!problem && buffer.on_cpu) {
      const std::vector<Conflict> others =
          Overlapping(buffer.region, buffer.written, /*cpu_only=*/true);
      const auto first = std::ranges::find_if(others, [](const Conflict& each) {
        return each.flight->RacesWithUseOf(*each.buffer);
      });
      if (first == others.end()) break;
      Flight& other = *first->flight;
      if (other.dropped_) {
        other.ReportUnwaited({recorder_.RowOf(call_)});
        continue;
      }
      problem = {
          .kind = Kind::kBufferRace,
          .sentence =
              "gave a call a buffer that overlaps one in flight, and "
              "one of the two calls writes it",
          .rows = {other.RowInFlight()},
          .notes = {"wait() for the first call before making the second"}};
    }
  }
  if (!problem) return;
  problem->rows.push_back(recorder_.RowOf(call_));
  recorder_.Refuse(call_, *std::move(problem));
}

std::optional<Problem> Flight::FindOwnOverlap() const {
  if (buffers_.size() < 2) return std::nullopt;
  BufferIndex<const Region*> outputs;
  for (const Buffer& buffer : buffers_) {
    if (!buffer.written || buffer.shadow == nullptr) continue;
    if (outputs.Find(buffer.region, [](const Region*) { return true; })) {
      return Problem{.kind = Kind::kBufferRace,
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
      return Problem{
          .kind = Kind::kBufferRace,
          .sentence = "gave a call an input that overlaps its output",
          .notes = {"only a gather or a scatter works in place, on the rank's "
                    "own part"}};
    }
  }
  return std::nullopt;
}

bool Flight::RacesWithUseOf(const Buffer& buffer) const {
  return buffer.shadow != nullptr || races_();
}

bool Flight::Allowed(Kind kind) const {
  return Has(call_.allowed | AllowedNow(), kind);
}

void Flight::Observe() {
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
}

void Flight::ObserveByFuture() {
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
  if (watched_) all.with_future.emplace(call_.serial, this);
}

bool Flight::observed() const {
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  return !all.unobserved.contains(call_.serial);
}

void Flight::Abandon() {
  Flights& all = All();
  const std::scoped_lock lock(all.mutex);
  all.unobserved.erase(call_.serial);
  all.with_future.erase(call_.serial);
  if (!watched_.exchange(false)) return;
  for (const Buffer& buffer : buffers_)
    all.IndexFor(buffer).Remove(buffer.region);
}

void Flight::AbandonFutures(absl::FunctionRef<bool(const Call&)> affected) {
  for (const std::shared_ptr<Flight>& flight : Listed(&Flights::with_future)) {
    if (!affected(flight->call_)) continue;
    flight->Abandon();
    flight->recorder_.Excuse(flight->call_);
  }
}

bool Flight::HasChanged(size_t buffer) const {
  const Buffer& own = buffers_[buffer];
  return own.shadow != nullptr &&
         (own.moved() || own.region.Checksum() != checksums_[buffer]);
}

bool Flight::HandOverOutputs() {
  // An input may lie in an output, so the inputs are checked first.
  bool changed = false;
  for (size_t i = 0; i < buffers_.size(); ++i)
    changed = changed || (!buffers_[i].written && HasChanged(i));

  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    if (!buffer.written || buffer.shadow == nullptr) continue;
    // The result must not undo what a program wrote after it had given up.
    if (buffer.moved() || (!watched_ && HasChanged(i)) ||
        buffer.region.CopyFrom(buffer.shadow) != checksums_[i]) {
      changed = true;
    }
  }
  return changed;
}

bool Flight::End(bool succeeded) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return false;
  AddToJournal(
      {.type = succeeded ? Entry::kEnd : Entry::kGivenUp, .id = call_.serial});
  if (succeeded && HandOverOutputs() && watched_) ReportWrite();
  Abandon();
  ended_ = true;
  return true;
}

bool Flight::Land() { return End(/*succeeded=*/true); }

bool Flight::Fail() {
  if (!End(/*succeeded=*/false)) return false;
  recorder_.Withdraw(call_);
  return true;
}

void Flight::Drop(bool may_complete_it) {
  dropped_ = true;
  {
    // A write may have caused the exception that now drops the work.
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < buffers_.size() && watched_; ++i) {
      if (HasChanged(i)) {
        ReportWrite();
        Abandon();
      }
    }
  }
  if (!may_complete_it && !observed()) ReportUnwaited({});
}

std::vector<Flight::Conflict> Flight::ConflictsWith(const Region& region,
                                                    bool writes) {
  std::vector<Conflict> found = Overlapping(region, writes, /*cpu_only=*/false);
  std::erase_if(found, [&](const Conflict& each) {
    Flight& flight = *each.flight;
    if (!flight.Allowed(Kind::kBufferRace))
      return !flight.RacesWithUseOf(*each.buffer);
    if (writes) flight.had_allowed_write_ = true;
    return true;
  });
  return found;
}

Row Flight::RowInFlight() const {
  Row row = recorder_.RowOf(call_);
  row.action += ", in flight";
  return row;
}

void Flight::ReportOnce(const Problem& problem) {
  if (Allowed(problem.kind)) return;
  {
    Flights& all = All();
    const std::scoped_lock lock(all.mutex);
    if (!all.reported.emplace(problem.kind, call_.site).second) return;
  }
  recorder_.Report(problem);
}

void Flight::ReportUse(std::string_view name, std::string_view argument,
                       bool writes) {
  const auto stack = std::make_unique_for_overwrite<RawStack>();
  stack->Capture();
  Row row{.rank = call_.rank,
          .action = std::string(name),
          .arguments = std::string(argument),
          .raw_stack = std::string(stack->text())};
  if (dropped_) return ReportUnwaited({std::move(row)});
  ReportOnce(
      {.kind = Kind::kBufferRace,
       .sentence = writes ? kWrote : "read an output of a call in flight",
       .rows = {RowInFlight(), std::move(row)},
       .notes = {writes ? kWaitOrCopy
                        : "wait() for the call, or for its future, "
                          "before its result is used"}});
}

void Flight::ReportWrite() {
  if (had_allowed_write_) return;
  ReportOnce({.kind = Kind::kBufferRace,
              .sentence = kWrote,
              .rows = {recorder_.RowOf(call_)},
              .notes = {kWaitOrCopy},
              .age_ns = absl::ToInt64Nanoseconds(Uptime() - start_time_)});
}

void Flight::ReportUnwaited(std::vector<Row> use) {
  Abandon();
  use.insert(use.begin(), recorder_.RowOf(call_));
  ReportOnce(
      {.kind = Kind::kUnwaitedWork,
       .sentence =
           dropped_ ? "dropped the work of a call without having observed its "
                      "completion"
                    : "finished without having observed a call's completion",
       .rows = std::move(use),
       .notes = {"keep the work, and wait() for it before the buffers are "
                 "used again"}});
}

void Flight::ReportUnobserved() {
  for (const std::shared_ptr<Flight>& flight : Listed(&Flights::unobserved))
    flight->ReportUnwaited({});
}

}  // namespace lockstep::internal
