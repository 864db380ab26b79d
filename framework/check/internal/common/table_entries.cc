#include "lockstep/check/internal/common/table_entries.h"

#include <algorithm>
#include <functional>

namespace lockstep::internal::inline check {
namespace {

class Reader {
 public:
  explicit Reader(int world_size) : world_size_(world_size) {}

  void TakeGroup(std::string_view bytes) {
    const auto group = FromTableEntry<GroupEntry>(bytes);
    if (group && std::ranges::all_of(group->ranks,
                                     [&](int rank) { return IsRank(rank); })) {
      snapshot_.groups[group->id] = {.name = group->name,
                                     .ranks = group->ranks};
    }
  }

  void Take(TableEntryType type, std::string_view bytes) {
    switch (type) {
      case TableEntryType::kMember:
      case TableEntryType::kHadFailedCall:
      case TableEntryType::kAborted:
      case TableEntryType::kClosed:
      case TableEntryType::kBroken:
      case TableEntryType::kRestarted:
        return TakeNote(type, bytes);
      case TableEntryType::kOpenCall:
      case TableEntryType::kAgreedCall:
      case TableEntryType::kLastCall:
      case TableEntryType::kGivenUpCall:
        return TakeCall(type, bytes);
      case TableEntryType::kWait:
        if (const auto wait = ParseWithValidRank<Wait>(bytes)) {
          snapshot_.waits.push_back(*wait);
        }
        return;
      case TableEntryType::kSite:
        if (const auto site = ParseWithValidRank<Site>(bytes)) {
          snapshot_.stacks[{site->rank, site->id}] = site->raw_stack;
        }
        return;
      case TableEntryType::kThread:
        if (const auto note = ParseWithValidRank<ThreadNote>(bytes)) {
          ThreadRole& role = snapshot_.roles[note->rank][note->thread];
          role = std::max(role, note->role);
        }
        return;
      case TableEntryType::kGroupName:
        if (const auto group = FromTableEntry<GroupEntry>(bytes);
            group && snapshot_.groups.contains(group->id)) {
          snapshot_.groups[group->id].name = group->name;
        }
        return;
      case TableEntryType::kGroup:
        return;
    }
  }

  CallTableSnapshot Finish() && {
    const auto order = [](const Call& call) {
      return std::pair(call.rank, call.serial);
    };
    std::ranges::sort(snapshot_.open, {}, order);
    std::ranges::sort(snapshot_.last, {}, order);
    return std::move(snapshot_);
  }

 private:
  bool IsRank(int rank) const { return rank >= 0 && rank < world_size_; }

  template <typename T>
  std::optional<T> ParseWithValidRank(std::string_view bytes) const {
    std::optional<T> value = FromTableEntry<T>(bytes);
    return value && IsRank(value->rank) ? value : std::nullopt;
  }

  void TakeNote(TableEntryType type, std::string_view bytes) {
    const auto note = ParseWithValidRank<Note>(bytes);
    if (!note || !snapshot_.groups.contains(note->group)) return;
    GroupState& group = snapshot_.groups[note->group];
    if (type == TableEntryType::kMember) group.joined.insert(note->rank);
    if (type == TableEntryType::kHadFailedCall) group.had_failed_call = true;
    if (type == TableEntryType::kAborted)
      group.aborted = group.had_failed_call = true;
    if (type == TableEntryType::kClosed) group.closed = true;
    if (type == TableEntryType::kBroken) group.broken = true;
    if (type == TableEntryType::kRestarted) group.Lose(note->rank);
  }

  void TakeCall(TableEntryType type, std::string_view bytes) {
    auto call = ParseWithValidRank<Call>(bytes);
    if (!call || !snapshot_.groups.contains(call->group) ||
        (call->peer != kAnyRank && !IsRank(call->peer))) {
      return;
    }
    (type == TableEntryType::kOpenCall   ? snapshot_.open
     : type == TableEntryType::kLastCall ? snapshot_.last
     : type == TableEntryType::kGivenUpCall
         ? snapshot_.given_up
         : snapshot_.groups[call->group].agreed)
        .push_back(*std::move(call));
  }

  const int world_size_;
  CallTableSnapshot snapshot_;
};

}  // namespace

uint64_t KeyOf(TableEntryType type, uint64_t a, uint64_t b, uint64_t c) {
  // Abseil's hash differs from process to process.
  const uint64_t words[] = {static_cast<uint64_t>(type), a, b, c};
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(words), sizeof(words)});
}

CallTableSnapshot CallTableSnapshot::Parse(const std::vector<std::string>& all,
                                           int world_size) {
  Reader reader(world_size);
  for (const std::string& bytes : all) {
    if (TableEntryType{bytes[0]} == TableEntryType::kGroup)
      reader.TakeGroup(bytes);
  }
  for (const std::string& bytes : all)
    reader.Take(TableEntryType{bytes[0]}, bytes);
  return std::move(reader).Finish();
}

std::string CallTableSnapshot::StackOf(const Call& call) const {
  const auto found = stacks.find({call.rank, call.site});
  return found == stacks.end() ? "" : found->second;
}

}  // namespace lockstep::internal::inline check
