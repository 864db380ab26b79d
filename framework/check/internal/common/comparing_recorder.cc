#include "lockstep/check/internal/common/comparing_recorder.h"

#include <utility>

#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/check/scopes.h"

namespace lockstep::internal::inline check {
namespace {

// Returns the key of the unmatched sends from one rank to another with one tag,
// or of the unmatched receives for them.
uint64_t QueueKey(Side side, uint64_t group, int from, int to, int tag) {
  const auto both = [](uint32_t high, uint32_t low) {
    return uint64_t{high} << 32 | low;
  };
  return KeyOf(TableEntryType::kOpenCall, group, both(from, to),
               both(static_cast<uint32_t>(side), tag));
}

// Returns the key under which `call` waits to be paired if `side` is its own,
// and otherwise the key under which its peer's call does.
uint64_t QueueKey(Side side, const Call& call) {
  const bool sends = call.side == Side::kSend;
  return QueueKey(side, call.group, sends ? call.rank : call.peer,
                  sends ? call.peer : call.rank, call.tag);
}

uint64_t DeferredKey(uint64_t group, int receiver, int tag) {
  return QueueKey(Side::kReceive, group, kAnyRank, receiver, tag);
}

// Whether all calls that agree with this one also agree with each other, so
// that one comparison is enough.
bool AgreementIsTransitive(const Call& call) {
  return call.allowed == 0 &&
         (!call.signature.tensors.empty() || call.signature.gives.empty());
}

}  // namespace

void ComparingRecorder::AddSite(int site, const std::string& raw_stack) {
  Access table = Lock();
  Add(table, KeyOf(TableEntryType::kSite, rank()),
      ToTableEntry(TableEntryType::kSite, Site{rank(), site, raw_stack}));
}

std::optional<Finding> ComparingRecorder::Check(const Call& call,
                                                std::string_view entry) {
  const std::optional<Call> other = FromTableEntry<Call>(entry);
  if (!other) {
    return Finding{.sentence = "found the checker's records overwritten"};
  }
  const std::optional<Disagreement> disagreement = Compare(*other, call);
  if (!disagreement) return std::nullopt;
  return DescribeMismatch(
      *other, call, *disagreement,
      CallTableSnapshot::Parse(shared_table().ReadAll(), world_size()));
}

std::optional<Finding> ComparingRecorder::PostCollective(
    Access& table, const Call& call, const std::string& entry) {
  const uint64_t key =
      KeyOf(TableEntryType::kOpenCall, call.group, call.number);
  const std::vector<SharedCallTable::Id> earlier = table.All(key);
  // The part that a rank sends to itself must match what it expects, too.
  std::optional<Finding> finding;
  if (!AgreementIsTransitive(call)) finding = Check(call, entry);
  for (const SharedCallTable::Id id : earlier) {
    if (!finding) finding = Check(call, table.Bytes(id));
    if (finding) break;
    const std::optional<Call> other =
        earlier.size() > 1 ? FromTableEntry<Call>(table.Bytes(id))
                           : std::nullopt;
    if (other && AgreementIsTransitive(*other) && AgreementIsTransitive(call))
      break;
  }
  if (finding || earlier.size() + 1 < MembersOf(call.group).size() ||
      table.First(KeyOf(TableEntryType::kBroken, call.group)) != 0) {
    Add(table, key, entry);
  } else {
    for (const SharedCallTable::Id id : earlier) table.Remove(id);
    KeepLast(table, TableEntryType::kAgreedCall, call.group, entry);
  }
  return finding;
}

std::optional<Finding> ComparingRecorder::Pair(Access& table,
                                               const Call& call) {
  const SharedCallTable::Id other = table.First(
      QueueKey(call.side == Side::kSend ? Side::kReceive : Side::kSend, call));
  std::optional<Finding> finding;
  if (other != 0) finding = Check(call, table.Bytes(other));
  if (const auto peer = FromTableEntry<Call>(table.Bytes(other))) {
    AddToJournal({.type = JournalEntry::kMet,
                  .id = call.serial,
                  .number = peer->serial,
                  .peer = peer->rank});
  }
  if (other == 0 || finding) {
    Add(table, QueueKey(call.side, call),
        ToTableEntry(TableEntryType::kOpenCall, call));
  } else {
    table.Remove(other);
  }
  return finding;
}

// The backend chooses which unmatched send goes to which deferred receive. We
// report a mismatch only if no possible pair agrees.
std::optional<Finding> ComparingRecorder::CheckAnySource(Access& table,
                                                         uint64_t group,
                                                         int receiver,
                                                         int tag) {
  // In a replay, the table may already hold a send that was really made later.
  if (source_ == Source::kReplay) return std::nullopt;
  std::optional<std::pair<Call, SharedCallTable::Id>> mismatch;
  for (const SharedCallTable::Id id :
       table.All(DeferredKey(group, receiver, tag))) {
    const std::optional<Call> receive = FromTableEntry<Call>(table.Bytes(id));
    for (const int sender : MembersOf(group)) {
      if (!receive || (receive->peer != kAnyRank && receive->peer != sender)) {
        continue;
      }
      const SharedCallTable::Id open =
          table.First(QueueKey(Side::kSend, group, sender, receiver, tag));
      const std::optional<Call> send = FromTableEntry<Call>(table.Bytes(open));
      if (!send) continue;
      if (!Compare(*send, *receive)) return std::nullopt;
      if (!mismatch) mismatch = {*receive, open};
    }
  }
  if (!mismatch) return std::nullopt;
  return Check(mismatch->first, table.Bytes(mismatch->second));
}

std::optional<Finding> ComparingRecorder::PostTransfer(Access& table,
                                                       const Call& call) {
  if (call.side == Side::kSend) {
    std::optional<Finding> finding = Pair(table, call);
    return finding ? finding
                   : CheckAnySource(table, call.group, call.peer, call.tag);
  }
  auto& deferred = deferred_[call.group];
  if (call.peer != kAnyRank && !deferred.contains(call.tag)) {
    return Pair(table, call);
  }
  std::deque<Deferred>& queue = deferred[call.tag];
  queue.push_back({call, Add(table, DeferredKey(call.group, rank(), call.tag),
                             ToTableEntry(TableEntryType::kOpenCall, call))});
  // On Gloo this receive may overtake the earlier ones. The pairing is then
  // unknown, so none of them can be blamed for a mismatch.
  if (call.peer != kAnyRank) {
    for (Deferred& each : queue) each.call.allowed = ~KindSet{0};
  }
  if (queue.size() > 1 || source_ == Source::kReplay)
    return CheckAnySource(table, call.group, rank(), call.tag);
  // No other receive is waiting for these sends, so the backend may pick any of
  // them, and each must agree with this receive.
  std::optional<Finding> finding;
  for (const int sender : MembersOf(call.group)) {
    const SharedCallTable::Id send = table.First(
        QueueKey(Side::kSend, call.group, sender, rank(), call.tag));
    if (send != 0 && !finding) finding = Check(call, table.Bytes(send));
  }
  return finding;
}

std::optional<Finding> ComparingRecorder::PairDeferred(Access& table,
                                                       uint64_t group,
                                                       int tag) {
  auto& deferred = deferred_[group];
  std::deque<Deferred>& queue = deferred[tag];
  std::optional<Finding> finding;
  while (!finding && !queue.empty() && queue.front().call.peer != kAnyRank) {
    table.Remove(queue.front().id);
    finding = Pair(table, queue.front().call);
    queue.pop_front();
  }
  if (queue.empty()) deferred.erase(tag);
  return finding;
}

void ComparingRecorder::NoteSource(const Call& call, int member) {
  std::optional<Finding> finding;
  {
    Access table = Lock();
    for (Deferred& each : deferred_[call.group][call.tag]) {
      if (each.call.serial == call.serial) {
        each.call.peer = MembersOf(call.group).at(member);
      }
    }
    finding = PairDeferred(table, call.group, call.tag);
  }
  if (finding) Refuse(call, *std::move(finding));
}

// Notes that no peer has to answer `call`. For sends and receives, only the
// latest such entry is kept for each peer and tag.
void ComparingRecorder::AddGivenUp(Access& table, const Call& call) {
  AddOnce(table, TableEntryType::kHadFailedCall, call.group);
  const bool collective = call.side == Side::kCollective;
  const uint64_t open =
      collective ? KeyOf(TableEntryType::kOpenCall, call.group, call.number)
                 : QueueKey(call.side, call);
  if (collective && table.First(open) == 0) return;
  const uint64_t key = KeyOf(TableEntryType::kGivenUpCall, open, rank());
  table.Remove(table.First(key));
  Add(table, key, ToTableEntry(TableEntryType::kGivenUpCall, call));
}

void ComparingRecorder::AllowUnanswered(const Call& call) {
  Access table = Lock();
  AddGivenUp(table, call);
}

void ComparingRecorder::Withdraw(const Call& call) {
  std::optional<Finding> finding;
  {
    Access table = Lock();
    AddGivenUp(table, call);
    if (call.side == Side::kCollective) return;
    for (const uint64_t key : {QueueKey(call.side, call),
                               DeferredKey(call.group, rank(), call.tag)}) {
      for (const SharedCallTable::Id id : table.All(key)) {
        const std::optional<Call> open = FromTableEntry<Call>(table.Bytes(id));
        if (open && open->serial == call.serial) table.Remove(id);
      }
    }
    std::erase_if(deferred_[call.group][call.tag], [&](const Deferred& each) {
      return each.call.serial == call.serial;
    });
    finding = PairDeferred(table, call.group, call.tag);
  }
  if (finding) Report(*finding);
}

std::optional<Finding> ComparingRecorder::Match(Access& table, const Call& call,
                                                const std::string& entry) {
  return call.side == Side::kCollective ? PostCollective(table, call, entry)
                                        : PostTransfer(table, call);
}

}  // namespace lockstep::internal::inline check
