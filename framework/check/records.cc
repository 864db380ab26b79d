#include "lockstep/check/records.h"

#include <algorithm>
#include <functional>

namespace lockstep::internal {
namespace {

class Reader {
 public:
  explicit Reader(int world_size) : world_size_(world_size) {}

  void TakeGroup(std::string_view bytes) {
    const auto group = FromRecord<GroupRecord>(bytes);
    if (group && std::ranges::all_of(group->ranks,
                                     [&](int rank) { return IsRank(rank); })) {
      records_.groups[group->id] = {.name = group->name, .ranks = group->ranks};
    }
  }

  void Take(Record type, std::string_view bytes) {
    switch (type) {
      case Record::kMember:
      case Record::kTroubled:
      case Record::kAborted:
      case Record::kClosed:
      case Record::kBroken:
        return TakeNote(type, bytes);
      case Record::kOpenCall:
      case Record::kAgreedCall:
      case Record::kLastCall:
      case Record::kGivenUpCall:
        return TakeCall(type, bytes);
      case Record::kWait:
        if (const auto wait = OfARank<Wait>(bytes)) {
          records_.waits.push_back(*wait);
        }
        return;
      case Record::kSite:
        if (const auto site = OfARank<Site>(bytes)) {
          records_.stacks[{site->rank, site->id}] = site->raw_stack;
        }
        return;
      case Record::kThread:
        if (const auto note = OfARank<ThreadNote>(bytes)) {
          ThreadRole& role = records_.roles[note->rank][note->thread];
          role = std::max(role, note->role);
        }
        return;
      case Record::kGroup:
        return;
    }
  }

  Records Finish() && {
    const auto order = [](const Call& call) {
      return std::pair(call.rank, call.serial);
    };
    std::ranges::sort(records_.open, {}, order);
    std::ranges::sort(records_.last, {}, order);
    return std::move(records_);
  }

 private:
  bool IsRank(int rank) const { return rank >= 0 && rank < world_size_; }

  template <typename T>
  std::optional<T> OfARank(std::string_view bytes) const {
    std::optional<T> value = FromRecord<T>(bytes);
    return value && IsRank(value->rank) ? value : std::nullopt;
  }

  void TakeNote(Record type, std::string_view bytes) {
    const auto note = OfARank<Note>(bytes);
    if (!note || !records_.groups.contains(note->group)) return;
    GroupState& group = records_.groups[note->group];
    if (type == Record::kMember) group.joined.insert(note->rank);
    if (type == Record::kTroubled) group.troubled = true;
    if (type == Record::kAborted) group.aborted = group.troubled = true;
    if (type == Record::kClosed) group.closed = true;
    if (type == Record::kBroken) group.broken = true;
  }

  void TakeCall(Record type, std::string_view bytes) {
    auto call = OfARank<Call>(bytes);
    if (!call || !records_.groups.contains(call->group) ||
        (call->peer != kAnyRank && !IsRank(call->peer))) {
      return;
    }
    (type == Record::kOpenCall      ? records_.open
     : type == Record::kLastCall    ? records_.last
     : type == Record::kGivenUpCall ? records_.given_up
                                    : records_.groups[call->group].agreed)
        .push_back(*std::move(call));
  }

  const int world_size_;
  Records records_;
};

}  // namespace

uint64_t KeyOf(Record type, uint64_t a, uint64_t b, uint64_t c) {
  // Abseil's hash differs from process to process.
  const uint64_t words[] = {static_cast<uint64_t>(type), a, b, c};
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(words), sizeof(words)});
}

Records Records::Parse(const std::vector<std::string>& all, int world_size) {
  Reader reader(world_size);
  for (const std::string& bytes : all) {
    if (Record{bytes[0]} == Record::kGroup) reader.TakeGroup(bytes);
  }
  for (const std::string& bytes : all) reader.Take(Record{bytes[0]}, bytes);
  return std::move(reader).Finish();
}

std::string Records::StackOf(const Call& call) const {
  const auto found = stacks.find({call.rank, call.site});
  return found == stacks.end() ? "" : found->second;
}

}  // namespace lockstep::internal
