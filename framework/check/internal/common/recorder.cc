#include "lockstep/check/internal/common/recorder.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/check/scopes.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline check {
namespace {

constexpr size_t kLastCalls = 3;
constexpr size_t kMaxSites = 4096;

Recorder* active = nullptr;
pid_t active_pid = 0;

}  // namespace

Recorder::Recorder(SharedCallTable table, int rank, int world_size, Sink sink)
    : table_(std::move(table)),
      rank_(rank),
      world_size_(world_size),
      sink_(std::move(sink)) {}

uint64_t Recorder::Join(const std::string& name,
                        const std::vector<int>& ranks) {
  Access table(table_);
  OnChange(recorder_event::Join{name, ranks});
  uint64_t id = std::hash<std::string>()(
      absl::StrCat(absl::StrJoin(ranks, ","), " ", name));
  int number = 1;
  // A restarted rank finds the groups of its earlier process only in the table.
  while (groups_.contains(id) ||
         table.First(KeyOf(TableEntryType::kRestarted, id, rank_)) != 0) {
    ++number;
    id = KeyOf(TableEntryType::kGroup, id);
  }
  const std::string shown =
      number == 1 ? name : absl::StrCat(name, " #", number);
  groups_[id] = {.name = shown,
                 .ranks = ranks,
                 .member = static_cast<int>(std::ranges::find(ranks, rank_) -
                                            ranks.begin())};
  if (table.First(id) == 0) {
    Add(table, id,
        ToTableEntry(TableEntryType::kGroup, GroupEntry{id, shown, ranks}));
  }
  Add(table, KeyOf(TableEntryType::kMember, id),
      ToTableEntry(TableEntryType::kMember, Note{id, rank_}));
  return id;
}

void Recorder::Rename(uint64_t group, const std::string& name) {
  Access table(table_);
  OnChange(recorder_event::Rename{group, name});
  groups_[group].name = name;
  const uint64_t key = KeyOf(TableEntryType::kGroupName, group);
  table.Remove(table.First(key));
  Add(table, key,
      ToTableEntry(TableEntryType::kGroupName, GroupEntry{group, name}));
}

void Recorder::TakeOver(int restarts) {
  constexpr int64_t kSerialsPerProcess = int64_t{1} << 40;
  Access table(table_);
  serial_ = restarts * kSerialsPerProcess;
  last_site_ = restarts * static_cast<int>(kMaxSites);
  const auto remove_all = [&](uint64_t key) {
    for (const SharedCallTable::Id id : table.All(key)) table.Remove(id);
  };
  CallTableSnapshot old =
      CallTableSnapshot::Parse(table_.ReadAll(), world_size_);
  for (const Wait& wait : old.waits) {
    if (wait.rank == rank_)
      remove_all(KeyOf(TableEntryType::kWait, rank_, wait.serial));
  }
  for (const auto& [thread, role] : old.roles[rank_])
    remove_all(KeyOf(TableEntryType::kThread, thread, rank_));
  for (const auto& [id, group] : old.groups) {
    if (!group.joined.contains(rank_)) continue;
    Add(table, KeyOf(TableEntryType::kRestarted, id, rank_),
        ToTableEntry(TableEntryType::kRestarted, Note{id, rank_}));
  }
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
  const int site = ++last_site_;
  stacks_[site] = stack->text();
  sites_.emplace(std::move(addresses), site);
  AddSite(site, stacks_[site]);
  return site;
}

void Recorder::Annotate(uint64_t group, Call& call) {
  if (before_call_ != nullptr) before_call_();
  call.group = group;
  call.rank = rank_;
  call.site = SiteOfCaller();
  call.allowed = AllowedNow();
  call.signature.label = LabelNow();
}

SharedCallTable::Id Recorder::Add(Access& table, uint64_t key,
                                  std::string_view entry) {
  const SharedCallTable::Id id = table.Add(key, entry);
  if (id == 0 && !std::exchange(full_, true)) {
    sink_({.sentence = "has more calls that its peers have not answered than "
                       "the checker can hold: about a million for all ranks",
           .notes = {"wait for some of them, or run with --lockstep_check=off"},
           .refusal = true});
  }
  return id;
}

void Recorder::AddOnce(Access& table, TableEntryType type, uint64_t group) {
  const uint64_t key = KeyOf(type, group);
  if (table.First(key) == 0) {
    Add(table, key, ToTableEntry(type, Note{group, rank_}));
  }
}

void Recorder::KeepLast(Access& table, TableEntryType type, uint64_t owner,
                        std::string entry) {
  const uint64_t key = KeyOf(type, owner);
  if (const auto kept = table.All(key); kept.size() >= kLastCalls) {
    table.Remove(kept.front());
  }
  entry[0] = static_cast<char>(type);
  Add(table, key, entry);
}

void Recorder::Post(Call& call) {
  std::optional<Finding> finding;
  {
    Access table(table_);
    Group& group = groups_[call.group];
    call.member = group.member;
    call.serial = ++serial_;
    if (call.side == Side::kCollective) {
      call.number = call.signature.replay_of == 0
                        ? ++group.collectives
                        : -++group.replayed_collectives;
    }
    const std::string entry = ToTableEntry(TableEntryType::kOpenCall, call);
    table.CountCall();
    KeepLast(table, TableEntryType::kLastCall, rank_, entry);
    finding = Match(table, call, entry);
    if (full_ || table.First(KeyOf(TableEntryType::kBroken, call.group)) != 0) {
      finding = {.sentence = absl::StrCat("could not call ", call.signature.op,
                                          " in a group that had failed"),
                 .is_secondary = true};
    }
    // Mark the group while we hold the lock, so that a later call is not
    // reported as a separate mismatch.
    if (finding) AddOnce(table, TableEntryType::kBroken, call.group);
  }
  AddToJournal({.type = JournalEntry::kCall,
                .id = call.serial,
                .group = call.group,
                .number = call.number,
                .ordinal = call.ordinal,
                .text = CallText(call)});
  if (finding) Refuse(call, *std::move(finding));
}

void Recorder::AddNote(TableEntryType type, uint64_t group) {
  Access table(table_);
  OnChange(recorder_event::AddNote{type, group});
  AddOnce(table, type, group);
}

void Recorder::NoteClosed(uint64_t group) {
  AddNote(TableEntryType::kClosed, group);
}

void Recorder::NoteAborted(uint64_t group) {
  AddNote(TableEntryType::kAborted, group);
}

bool Recorder::WasAborted(uint64_t group) {
  return Access(table_).First(KeyOf(TableEntryType::kAborted, group)) != 0;
}

Wait Recorder::WaitFor(const Call& call) const {
  return {
      .rank = rank_,
      .serial = call.serial,
      .timed = call.timed || Has(call.allowed | AllowedNow(), Kind::kDeadlock),
      .group = call.group,
      .peer = call.peer};
}

SharedCallTable::Id Recorder::BeginWait(const Call& call, int thread,
                                        bool timed) {
  Wait wait = WaitFor(call);
  wait.thread = thread;
  wait.timed = wait.timed || timed;
  return AddWait(wait);
}

SharedCallTable::Id Recorder::BeginWait(const Call& call, AddressRange future) {
  Wait wait = WaitFor(call);
  wait.future = future;
  return AddWait(wait);
}

SharedCallTable::Id Recorder::AddWait(const Wait& wait) {
  Access table(table_);
  const SharedCallTable::Id id =
      Add(table, KeyOf(TableEntryType::kWait, rank_, wait.serial),
          ToTableEntry(TableEntryType::kWait, wait));
  OnChange(recorder_event::AddWait{id, wait});
  return id;
}

SharedCallTable::Id Recorder::AddThread(int thread, ThreadRole role) {
  const ThreadNote note{rank_, thread, role};
  Access table(table_);
  const SharedCallTable::Id id =
      Add(table, KeyOf(TableEntryType::kThread, thread, rank_),
          ToTableEntry(TableEntryType::kThread, note));
  OnChange(recorder_event::AddThread{id, note});
  return id;
}

void Recorder::Remove(SharedCallTable::Id id) {
  Access table(table_);
  OnChange(recorder_event::Remove{id});
  table.Remove(id);
}

bool Recorder::HasRole(int thread) {
  return Access(table_).First(KeyOf(TableEntryType::kThread, thread, rank_)) !=
         0;
}

std::string Recorder::StackOf(int site) {
  const std::scoped_lock lock(sites_mutex_);
  return stacks_.contains(site) ? stacks_.at(site) : "";
}

Row Recorder::RowOf(const Call& call) {
  std::string stack = StackOf(call.site);
  const Access guard(table_);
  const Group& group = groups_[call.group];
  return {.rank = rank_,
          .action = call.signature.op,
          .arguments =
              PlacedArguments(call, {.name = group.name, .ranks = group.ranks}),
          .raw_stack = std::move(stack),
          .serial = call.serial};
}

void Recorder::Refuse(const Call& call, Finding finding) {
  finding.refusal = true;
  sink_(finding);
  AddNote(TableEntryType::kBroken, call.group);
  throw RefusedCall(absl::StrCat(
      kRefusalWords, CallText(call), ": ",
      finding.whole_sentence ? "" : absl::StrCat("rank ", rank_, " "),
      finding.sentence));
}

Recorder* ActiveRecorder() {
  return active != nullptr && active_pid == OwnPid() ? active : nullptr;
}

void Activate(Recorder* recorder) {
  active = recorder;
  active_pid = OwnPid();
}

}  // namespace lockstep::internal::inline check
