#include "lockstep/check/recorder.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/journal.h"
#include "lockstep/check/mismatch.h"
#include "lockstep/check/scopes.h"
#include "lockstep/process/own_ids.h"
#include "lockstep/process/raw_stack.h"

namespace lockstep::internal {
namespace {

constexpr size_t kLastCalls = 3;
constexpr size_t kMaxSites = 4096;

Recorder* active = nullptr;
pid_t active_pid = 0;

// The open sends of one rank to another with one tag, or the receives for them.
uint64_t QueueKey(Side side, uint64_t group, int from, int to, int tag) {
  const auto both = [](uint32_t high, uint32_t low) {
    return uint64_t{high} << 32 | low;
  };
  return KeyOf(Record::kOpenCall, group, both(from, to),
               both(static_cast<uint32_t>(side), tag));
}

// Where a send or a receive stays until it is paired, or its peer's does.
uint64_t QueueKey(Side side, const Call& call) {
  const bool sends = call.side == Side::kSend;
  return QueueKey(side, call.group, sends ? call.rank : call.peer,
                  sends ? call.peer : call.rank, call.tag);
}

uint64_t DeferredKey(uint64_t group, int receiver, int tag) {
  return QueueKey(Side::kReceive, group, kAnyRank, receiver, tag);
}

// Whether all calls that fit this one fit each other.
bool SpeaksForAll(const Call& call) {
  return call.allowed == 0 &&
         (!call.signature.tensors.empty() || call.signature.gives.empty());
}

}  // namespace

Recorder::Recorder(Board board, int rank, int world_size, Sink sink)
    : board_(std::move(board)),
      rank_(rank),
      world_size_(world_size),
      sink_(std::move(sink)) {}

uint64_t Recorder::Join(const std::string& name,
                        const std::vector<int>& ranks) {
  Access board(board_);
  if (relay_) relay_({.type = Act::kJoin, .text = name, .ranks = ranks});
  uint64_t id = std::hash<std::string>()(
      absl::StrCat(absl::StrJoin(ranks, ","), " ", name));
  while (groups_.contains(id)) id = KeyOf(Record::kGroup, id);
  groups_[id] = {.name = name,
                 .ranks = ranks,
                 .member = static_cast<int>(std::ranges::find(ranks, rank_) -
                                            ranks.begin())};
  if (board.First(id) == 0) {
    Add(board, id, ToRecord(Record::kGroup, GroupRecord{id, name, ranks}));
  }
  Add(board, KeyOf(Record::kMember, id),
      ToRecord(Record::kMember, Note{id, rank_}));
  return id;
}

int Recorder::SiteOfCaller() {
  std::vector<uintptr_t> addresses = paths_.Capture();
  const std::scoped_lock lock(sites_mutex_);
  if (const auto known = sites_.find(addresses); known != sites_.end()) {
    return known->second;
  }
  if (sites_.size() >= kMaxSites) return 0;
  const auto stack = std::make_unique_for_overwrite<RawStack>();
  stack->Assign(addresses);
  const int site = static_cast<int>(stacks_.size());
  stacks_.emplace_back(stack->text());
  sites_.emplace(std::move(addresses), site);
  AddSite(site, stacks_.back());
  return site;
}

void Recorder::AddSite(int site, const std::string& raw_stack) {
  Access board(board_);
  if (relay_)
    return relay_({.type = Act::kSite, .number = site, .text = raw_stack});
  Add(board, KeyOf(Record::kSite, rank_),
      ToRecord(Record::kSite, Site{rank_, site, raw_stack}));
}

void Recorder::Stamp(uint64_t group, Call& call) {
  if (before_call_ != nullptr) before_call_();
  call.group = group;
  call.rank = rank_;
  call.site = SiteOfCaller();
  call.allowed = AllowedNow();
  call.signature.label = LabelNow();
}

Board::Id Recorder::Add(Access& board, uint64_t key, std::string_view record) {
  const Board::Id id = board.Add(key, record);
  if (id == 0 && !std::exchange(full_, true)) {
    sink_({.sentence = "has more calls that its peers have not answered than "
                       "the checker can hold: about a million for all ranks",
           .notes = {"wait for some of them, or run with --lockstep_check=off"},
           .refusal = true});
  }
  return id;
}

void Recorder::AddOnce(Access& board, Record type, uint64_t group) {
  const uint64_t key = KeyOf(type, group);
  if (board.First(key) == 0) {
    Add(board, key, ToRecord(type, Note{group, rank_}));
  }
}

void Recorder::KeepLast(Access& board, Record type, uint64_t owner,
                        std::string record) {
  const uint64_t key = KeyOf(type, owner);
  if (const auto kept = board.All(key); kept.size() >= kLastCalls) {
    board.Remove(kept.front());
  }
  record[0] = static_cast<char>(type);
  Add(board, key, record);
}

std::optional<Problem> Recorder::Check(const Call& call,
                                       std::string_view record) {
  const std::optional<Call> other = FromRecord<Call>(record);
  if (!other) {
    return Problem{.sentence = "found the checker's records overwritten"};
  }
  const std::optional<Disagreement> disagreement = Compare(*other, call);
  if (!disagreement) return std::nullopt;
  return DescribeMismatch(*other, call, *disagreement,
                          Records::Parse(board_.ReadAll(), world_size_));
}

std::optional<Problem> Recorder::PostCollective(Access& board, const Call& call,
                                                const std::string& record) {
  const uint64_t key = KeyOf(Record::kOpenCall, call.group, call.number);
  const std::vector<Board::Id> earlier = board.All(key);
  // What it gives to itself must fit too.
  std::optional<Problem> problem;
  if (!SpeaksForAll(call)) problem = Check(call, record);
  for (const Board::Id id : earlier) {
    if (!problem) problem = Check(call, board.Bytes(id));
    if (problem) break;
    const std::optional<Call> other =
        earlier.size() > 1 ? FromRecord<Call>(board.Bytes(id)) : std::nullopt;
    if (other && SpeaksForAll(*other) && SpeaksForAll(call)) break;
  }
  if (problem || earlier.size() + 1 < groups_[call.group].ranks.size() ||
      board.First(KeyOf(Record::kBroken, call.group)) != 0) {
    Add(board, key, record);
  } else {
    for (const Board::Id id : earlier) board.Remove(id);
    KeepLast(board, Record::kAgreedCall, call.group, record);
  }
  return problem;
}

std::optional<Problem> Recorder::Pair(Access& board, const Call& call) {
  const Board::Id other = board.First(
      QueueKey(call.side == Side::kSend ? Side::kReceive : Side::kSend, call));
  std::optional<Problem> problem;
  if (other != 0) problem = Check(call, board.Bytes(other));
  if (const auto peer = FromRecord<Call>(board.Bytes(other))) {
    AddToJournal({.type = Entry::kMet,
                  .id = call.serial,
                  .number = peer->serial,
                  .peer = peer->rank});
  }
  if (other == 0 || problem) {
    Add(board, QueueKey(call.side, call), ToRecord(Record::kOpenCall, call));
  } else {
    board.Remove(other);
  }
  return problem;
}

// The backend chooses which open send meets which of these receives. If no pair
// fits, it cannot choose well.
std::optional<Problem> Recorder::CheckAnySource(Access& board, uint64_t group,
                                                int receiver, int tag) {
  // In a replay, a send may seem open that was made only later.
  if (replays_) return std::nullopt;
  std::optional<std::pair<Call, Board::Id>> misfit;
  for (const Board::Id id : board.All(DeferredKey(group, receiver, tag))) {
    const std::optional<Call> receive = FromRecord<Call>(board.Bytes(id));
    for (const int sender : groups_[group].ranks) {
      if (!receive || (receive->peer != kAnyRank && receive->peer != sender)) {
        continue;
      }
      const Board::Id open =
          board.First(QueueKey(Side::kSend, group, sender, receiver, tag));
      const std::optional<Call> send = FromRecord<Call>(board.Bytes(open));
      if (!send) continue;
      if (!Compare(*send, *receive)) return std::nullopt;
      if (!misfit) misfit = {*receive, open};
    }
  }
  if (!misfit) return std::nullopt;
  return Check(misfit->first, board.Bytes(misfit->second));
}

std::optional<Problem> Recorder::PostTransfer(Access& board, const Call& call) {
  if (call.side == Side::kSend) {
    std::optional<Problem> problem = Pair(board, call);
    return problem ? problem
                   : CheckAnySource(board, call.group, call.peer, call.tag);
  }
  auto& deferred = groups_[call.group].deferred;
  if (call.peer != kAnyRank && !deferred.contains(call.tag)) {
    return Pair(board, call);
  }
  std::deque<Deferred>& queue = deferred[call.tag];
  queue.push_back({call, Add(board, DeferredKey(call.group, rank_, call.tag),
                             ToRecord(Record::kOpenCall, call))});
  // On Gloo it may overtake those before it, so nobody knows who met whom.
  if (call.peer != kAnyRank) {
    for (Deferred& each : queue) each.call.allowed = ~KindSet{0};
  }
  if (queue.size() > 1 || replays_)
    return CheckAnySource(board, call.group, rank_, call.tag);
  // No open send is spoken for, so the backend may take any of them.
  std::optional<Problem> problem;
  for (const int sender : groups_[call.group].ranks) {
    const Board::Id send =
        board.First(QueueKey(Side::kSend, call.group, sender, rank_, call.tag));
    if (send != 0 && !problem) problem = Check(call, board.Bytes(send));
  }
  return problem;
}

std::optional<Problem> Recorder::PairDeferred(Access& board, uint64_t group,
                                              int tag) {
  auto& deferred = groups_[group].deferred;
  std::deque<Deferred>& queue = deferred[tag];
  std::optional<Problem> problem;
  while (!problem && !queue.empty() && queue.front().call.peer != kAnyRank) {
    board.Remove(queue.front().id);
    problem = Pair(board, queue.front().call);
    queue.pop_front();
  }
  if (queue.empty()) deferred.erase(tag);
  return problem;
}

void Recorder::Post(Call& call) {
  std::optional<Problem> problem;
  std::string text = CallText(call);
  {
    Access board(board_);
    Group& group = groups_[call.group];
    call.member = group.member;
    call.serial = ++serial_;
    if (call.side == Side::kCollective) call.number = ++group.collectives;
    const std::string record = ToRecord(Record::kOpenCall, call);
    board.CountCall();
    AddToJournal({.type = Entry::kCall,
                  .id = call.serial,
                  .group = call.group,
                  .number = call.number,
                  .ordinal = call.ordinal,
                  .text = std::move(text)});
    KeepLast(board, Record::kLastCall, rank_, record);
    if (relay_) {
      relay_({.type = Act::kPost, .call = call});
    } else {
      problem = call.side == Side::kCollective
                    ? PostCollective(board, call, record)
                    : PostTransfer(board, call);
    }
    if (full_ || board.First(KeyOf(Record::kBroken, call.group)) != 0) {
      problem = {.sentence = absl::StrCat("could not call ", call.signature.op,
                                          " in a group that had failed"),
                 .echo = true};
    }
    // Under the lock, so that no later call is taken for a mismatch of its own.
    if (problem) AddOnce(board, Record::kBroken, call.group);
  }
  if (problem) Refuse(call, *std::move(problem));
}

void Recorder::NoteSource(const Call& call, int member) {
  std::optional<Problem> problem;
  {
    Access board(board_);
    if (relay_)
      return relay_({.type = Act::kSource, .number = member, .call = call});
    Group& group = groups_[call.group];
    for (Deferred& each : group.deferred[call.tag]) {
      if (each.call.serial == call.serial) {
        each.call.peer = group.ranks.at(member);
      }
    }
    problem = PairDeferred(board, call.group, call.tag);
  }
  if (problem) Refuse(call, *std::move(problem));
}

// Sends and receives keep one such record for each peer and tag.
void Recorder::AddGivenUp(Access& board, const Call& call) {
  AddOnce(board, Record::kTroubled, call.group);
  const bool collective = call.side == Side::kCollective;
  const uint64_t open = collective
                            ? KeyOf(Record::kOpenCall, call.group, call.number)
                            : QueueKey(call.side, call);
  if (collective && board.First(open) == 0) return;
  const uint64_t key = KeyOf(Record::kGivenUpCall, open, rank_);
  board.Remove(board.First(key));
  Add(board, key, ToRecord(Record::kGivenUpCall, call));
}

void Recorder::Excuse(const Call& call) {
  Access board(board_);
  if (relay_) return relay_({.type = Act::kExcuse, .call = call});
  AddGivenUp(board, call);
}

void Recorder::Withdraw(const Call& call) {
  std::optional<Problem> problem;
  {
    Access board(board_);
    if (relay_) return relay_({.type = Act::kWithdraw, .call = call});
    AddGivenUp(board, call);
    if (call.side == Side::kCollective) return;
    for (const uint64_t key : {QueueKey(call.side, call),
                               DeferredKey(call.group, rank_, call.tag)}) {
      for (const Board::Id id : board.All(key)) {
        const std::optional<Call> open = FromRecord<Call>(board.Bytes(id));
        if (open && open->serial == call.serial) board.Remove(id);
      }
    }
    std::erase_if(
        groups_[call.group].deferred[call.tag],
        [&](const Deferred& each) { return each.call.serial == call.serial; });
    problem = PairDeferred(board, call.group, call.tag);
  }
  if (problem) sink_(*problem);
}

void Recorder::AddNote(Record type, uint64_t group) {
  Access board(board_);
  if (relay_)
    relay_(
        {.type = Act::kNote, .number = static_cast<int>(type), .group = group});
  AddOnce(board, type, group);
}

void Recorder::NoteClosed(uint64_t group) { AddNote(Record::kClosed, group); }

void Recorder::NoteAborted(uint64_t group) { AddNote(Record::kAborted, group); }

bool Recorder::WasAborted(uint64_t group) {
  return Access(board_).First(KeyOf(Record::kAborted, group)) != 0;
}

Wait Recorder::WaitFor(const Call& call) const {
  return {
      .rank = rank_,
      .serial = call.serial,
      .timed = call.timed || Has(call.allowed | AllowedNow(), Kind::kDeadlock),
      .group = call.group,
      .peer = call.peer};
}

Board::Id Recorder::BeginWait(const Call& call, int thread, bool timed) {
  Wait wait = WaitFor(call);
  wait.thread = thread;
  wait.timed = wait.timed || timed;
  return AddWait(wait);
}

Board::Id Recorder::BeginWait(const Call& call, AddressRange future) {
  Wait wait = WaitFor(call);
  wait.future = future;
  return AddWait(wait);
}

Board::Id Recorder::AddWait(const Wait& wait) {
  Access board(board_);
  const Board::Id id = Add(board, KeyOf(Record::kWait, rank_, wait.serial),
                           ToRecord(Record::kWait, wait));
  if (relay_) relay_({.type = Act::kBeginWait, .number = id, .wait = wait});
  return id;
}

Board::Id Recorder::AddThread(int thread, ThreadRole role) {
  const ThreadNote note{rank_, thread, role};
  Access board(board_);
  const Board::Id id = Add(board, KeyOf(Record::kThread, thread, rank_),
                           ToRecord(Record::kThread, note));
  if (relay_) relay_({.type = Act::kThread, .number = id, .thread = note});
  return id;
}

void Recorder::Remove(Board::Id id) {
  Access board(board_);
  if (relay_) relay_({.type = Act::kRemove, .number = id});
  board.Remove(id);
}

bool Recorder::HasRole(int thread) {
  return Access(board_).First(KeyOf(Record::kThread, thread, rank_)) != 0;
}

Row Recorder::RowOf(const Call& call) {
  const std::scoped_lock lock(sites_mutex_);
  const Access guard(board_);
  const Group& group = groups_[call.group];
  return {.rank = rank_,
          .action = call.signature.op,
          .arguments =
              PlacedArguments(call, {.name = group.name, .ranks = group.ranks}),
          .raw_stack = stacks_[call.site],
          .serial = call.serial};
}

void Recorder::Refuse(const Call& call, Problem problem) {
  problem.refusal = true;
  sink_(problem);
  AddNote(Record::kBroken, call.group);
  throw RefusedCall(absl::StrCat(
      kRefusalWords, CallText(call), ": ",
      problem.whole_sentence ? "" : absl::StrCat("rank ", rank_, " "),
      problem.sentence));
}

void Recorder::Replay(const Act& act) {
  replays_ = true;
  const int number = static_cast<int>(act.number);
  Call call = act.call;
  switch (act.type) {
    case Act::kJoin:
      Join(act.text, act.ranks);
      return;
    case Act::kSite:
      return AddSite(number, act.text);
    case Act::kPost:
      return Post(call);
    case Act::kSource:
      return NoteSource(call, number);
    case Act::kWithdraw:
      return Withdraw(call);
    case Act::kExcuse:
      return Excuse(call);
    case Act::kNote:
      return AddNote(static_cast<Record>(number), act.group);
    case Act::kBeginWait:
      replayed_ids_[act.number] = AddWait(act.wait);
      return;
    case Act::kThread:
      replayed_ids_[act.number] = AddThread(act.thread.thread, act.thread.role);
      return;
    case Act::kRemove:
      if (const auto id = replayed_ids_.extract(act.number))
        Remove(id.mapped());
      return;
  }
}

Recorder* ActiveRecorder() {
  return active != nullptr && active_pid == OwnPid() ? active : nullptr;
}

void Activate(Recorder* recorder) {
  active = recorder;
  active_pid = OwnPid();
}

}  // namespace lockstep::internal
