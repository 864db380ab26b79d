#include "lockstep/check/flight.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/base/no_destructor.h"
#include "lockstep/check/journal.h"
#include "lockstep/check/scopes.h"

namespace lockstep::internal {
namespace {

// Finds the buffers that overlap a region, without a look at all of them.
class BufferIndex {
 public:
  void Add(const Region& region, const Flight* flight) {
    entries_.emplace(KeyOf(region), flight);
    extents_.insert(region.extent());
  }

  void Remove(const Region& region) {
    if (entries_.erase(KeyOf(region)) > 0) {
      extents_.erase(extents_.find(region.extent()));
    }
  }

  template <typename Counts>
  const Flight* Find(const Region& region, Counts counts) const {
    if (entries_.empty()) return nullptr;
    const intptr_t begin = KeyOf(region).first;
    for (auto entry = entries_.lower_bound({begin - *extents_.rbegin(), {}});
         entry != entries_.end() &&
         entry->first.first < begin + region.extent();
         ++entry) {
      const Region& other = *entry->first.second;
      if (other.Overlaps(region) && counts(other)) return entry->second;
    }
    return nullptr;
  }

  const Flight* Find(const Region& region) const {
    return Find(region, [](const Region&) { return true; });
  }

 private:
  using Key = std::pair<intptr_t, const Region*>;

  static Key KeyOf(const Region& region) {
    return {reinterpret_cast<intptr_t>(region.begin()), &region};
  }

  std::map<Key, const Flight*> entries_;
  std::multiset<int64_t> extents_;
};

// Of this process.
struct Airspace {
  std::mutex mutex;
  BufferIndex read;
  BufferIndex written;
  std::map<std::pair<int64_t, const Flight*>, const Flight*> unobserved;
  // Kind and site. A mistake in a loop is reported once.
  std::set<std::pair<Kind, int>> reported;

  BufferIndex& IndexFor(const Buffer& buffer) {
    return buffer.written ? written : read;
  }
};

Airspace& TheAirspace() {
  static absl::NoDestructor<Airspace> airspace;
  return *airspace;
}

bool IsInPlace(const Buffer& input, const Region& output) {
  const auto fits = [&](const Region& part, const Region& whole) {
    return part.extent() > whole.extent() || part.begin() == input.own_part;
  };
  return fits(input.region, output) && fits(output, input.region);
}

constexpr char kHowToObserve[] =
    "keep the work, and wait() for it before the buffers are used again";

}  // namespace

Flight::Flight(Recorder& recorder, Call call, std::vector<Buffer> buffers)
    : recorder_(recorder),
      call_(std::move(call)),
      buffers_(std::move(buffers)) {
  RequireApart();
  recorder_.Post(call_);
  Start();
}

Flight::~Flight() {
  Observe();
  End(/*check=*/false);
}

void Flight::RequireApart() const {
  Airspace& airspace = TheAirspace();
  Problem problem{.kind = Kind::kBufferRace};
  BufferIndex own;
  std::unique_lock lock(airspace.mutex);
  for (const Buffer& buffer : buffers_) {
    const Flight* other = airspace.written.Find(buffer.region);
    if (other == nullptr && buffer.written) {
      other = airspace.read.Find(buffer.region);
    }
    if (other != nullptr) {
      problem.sentence =
          "gave a call a buffer that overlaps one in flight, and one of the "
          "two calls writes it";
      problem.rows = {recorder_.RowOf(other->call_)};
      problem.rows[0].action += ", in flight";
      problem.notes = {"wait() for the first call before making the second"};
      break;
    }
    if (!buffer.written || buffers_.size() == 1) continue;
    if (own.Find(buffer.region) != nullptr) {
      problem.sentence = "gave a call outputs that overlap each other";
      problem.notes = {"copies of an at::Tensor share its memory"};
    }
    own.Add(buffer.region, this);
  }
  lock.unlock();
  for (const Buffer& buffer : buffers_) {
    if (!problem.sentence.empty() || buffer.written) continue;
    if (own.Find(buffer.region, [&](const Region& output) {
          return !IsInPlace(buffer, output);
        }) != nullptr) {
      problem.sentence = "gave a call an input that overlaps its output";
      problem.notes = {
          "only a gather or a scatter works in place, on the rank's own part"};
    }
  }
  if (problem.sentence.empty()) return;
  problem.rows.push_back(recorder_.RowOf(call_));
  recorder_.Refuse(call_, std::move(problem));
}

void Flight::FillShadows() {
  checksums_.resize(buffers_.size());
  BufferIndex filled;
  // An input may lie in an output. It is copied first, and stays readable.
  for (const bool written : {false, true}) {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = buffers_[i];
      if (buffer.written != written) continue;
      const bool fills = written && buffer.takes_filler;
      checksums_[i] =
          buffer.region.CopyTo(buffer.shadow, fills ? Region::Leave::kFiller
                                                    : Region::Leave::kAsItIs);
      if (fills && buffers_.size() > 1) filled.Add(buffer.region, this);
    }
  }
  bool in_place = false;
  for (const Buffer& buffer : buffers_) {
    if (buffer.written || filled.Find(buffer.region) == nullptr) continue;
    buffer.region.CopyFrom(buffer.shadow);
    in_place = true;
  }
  for (size_t i = 0; i < buffers_.size() && in_place; ++i) {
    if (buffers_[i].written) checksums_[i] = buffers_[i].region.Checksum();
  }
}

void Flight::Start() {
  FillShadows();
  Airspace& airspace = TheAirspace();
  const std::scoped_lock lock(airspace.mutex);
  for (const Buffer& buffer : buffers_) {
    airspace.IndexFor(buffer).Add(buffer.region, this);
  }
  airspace.unobserved.emplace(std::pair(call_.serial, this), this);
}

bool Flight::Allowed(Kind kind) const {
  return Has(call_.allowed | AllowedNow(), kind);
}

void Flight::Report(Kind kind, const std::string& sentence,
                    const std::string& note) const {
  recorder_.Report({.kind = kind,
                    .sentence = sentence,
                    .rows = {recorder_.RowOf(call_)},
                    .notes = {note}});
}

void Flight::Observe() {
  Airspace& airspace = TheAirspace();
  const std::scoped_lock lock(airspace.mutex);
  airspace.unobserved.erase({call_.serial, this});
}

bool Flight::End(bool check) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(ended_, true)) return false;
  AddToJournal(
      {.type = check ? Entry::kEnd : Entry::kGivenUp, .id = call_.serial});
  std::vector<bool> moved(buffers_.size());
  bool changed = false;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    const auto change = buffer.change ? buffer.change() : Buffer::Change::kNone;
    moved[i] = change == Buffer::Change::kMoved;
    changed =
        changed || change != Buffer::Change::kNone ||
        (check && !buffer.written && buffer.region.Checksum() != checksums_[i]);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    if (buffer.written && !moved[i] &&
        buffer.region.CopyFrom(buffer.shadow) != checksums_[i]) {
      changed = true;
    }
  }

  Airspace& airspace = TheAirspace();
  const std::scoped_lock airspace_lock(airspace.mutex);
  for (const Buffer& buffer : buffers_) {
    airspace.IndexFor(buffer).Remove(buffer.region);
  }
  if (check && changed && !Allowed(Kind::kBufferRace) &&
      airspace.reported.emplace(Kind::kBufferRace, call_.site).second) {
    Report(Kind::kBufferRace, "wrote to a buffer of a call in flight",
           "wait() for the call first, or give it a copy");
  }
  return true;
}

bool Flight::Land() {
  Observe();
  return End(/*check=*/true);
}

void Flight::Fail() {
  Observe();
  if (End(/*check=*/false)) recorder_.Withdraw(call_);
}

bool Flight::Drop() {
  Airspace& airspace = TheAirspace();
  std::unique_lock lock(airspace.mutex);
  const bool observed = airspace.unobserved.erase({call_.serial, this}) == 0;
  if (observed || Allowed(Kind::kUnwaitedWork)) {
    lock.unlock();
    // If it is in flight and yet observed, it was given up: by an abort, or
    // after a wait that timed out.
    if (End(/*check=*/false) && observed) recorder_.Withdraw(call_);
    return false;
  }
  if (airspace.reported.emplace(Kind::kUnwaitedWork, call_.site).second) {
    Report(Kind::kUnwaitedWork,
           "dropped the work of a call without having observed its completion",
           kHowToObserve);
  }
  // The outputs keep the filler, as the backend may be writing the shadows.
  for (const Buffer& buffer : buffers_) {
    airspace.IndexFor(buffer).Remove(buffer.region);
  }
  lock.unlock();
  const std::scoped_lock own_lock(mutex_);
  ended_ = true;
  return true;
}

bool Flight::ended() const {
  const std::scoped_lock lock(mutex_);
  return ended_;
}

void Flight::ReportUnobserved() {
  Airspace& airspace = TheAirspace();
  const std::scoped_lock lock(airspace.mutex);
  for (const auto& [key, flight] : std::exchange(airspace.unobserved, {})) {
    if (!flight->Allowed(Kind::kUnwaitedWork) &&
        airspace.reported.emplace(Kind::kUnwaitedWork, flight->call_.site)
            .second) {
      flight->Report(Kind::kUnwaitedWork,
                     "finished without having observed a call's completion",
                     kHowToObserve);
    }
  }
}

}  // namespace lockstep::internal
