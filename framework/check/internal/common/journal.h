// A log of when each rank did what, from which timelines are made. It is in
// shared memory, so it survives a rank's death. Only each rank's latest entries
// are kept.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_JOURNAL_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_JOURNAL_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/ipc/shared_memory.h"

namespace lockstep::internal::inline check {

struct JournalEntry {
  enum Type : uint8_t {
    // Each of the first three begins a span, which lasts until the kEnd or
    // kGivenUp entry with the same `id`.
    kCall,     // The id is the call's serial.
    kBarrier,  // A barrier of the harness.
    kStep,     // A step of the test, such as its body.

    kEnd,
    kGivenUp,  // The end of a call that failed or was abandoned.
    kMet,  // Call `id` and call `number` of `peer` are a send and its receive.
    kPoint,  // A FaultPoint().
  };

  Type type = kStep;
  int64_t nanoseconds = 0;  // The Uptime(), set by AddToJournal().
  int64_t id = 0;
  // Spans of different ranks with the same `group` and `number` belong
  // together, unless `number` is 0.
  uint64_t group = 0;
  int64_t number = 0;
  int64_t ordinal = 0;  // See Call::ordinal.
  int peer = 0;
  std::string text;  // Truncated to kMaxTextBytes.
};

// Each rank has a ring of fixed-size slots in one shared file. A writer
// reserves a slot with an atomic increment, and overwrites the oldest entry
// once the ring is full. The supervisor reads the rings when it makes a
// timeline.
class Journal {
 public:
  static constexpr size_t kEntriesPerRank = 4095;
  static constexpr size_t kMaxTextBytes = 200;

  static absl::StatusOr<Fd> Create(int world_size);
  static absl::StatusOr<Journal> Map(const Fd& file, int world_size);

  // Takes no lock, and is safe from several threads.
  void Write(int rank, JournalEntry entry);

  struct Page {
    // The oldest entry comes first. Damaged entries are left out.
    std::vector<JournalEntry> entries;
    bool cut = false;  // Whether older entries were overwritten.
  };
  Page Read(int rank) const;

 private:
  Journal(SharedMemory memory, int world_size);

  // A rank's first slot counts its entries. The others are a ring.
  char* Slot(int rank, size_t index) const;

  SharedMemory memory_;
  size_t slots_;  // The number of slots of each rank.
};

// Makes AddToJournal() write to `journal` as `rank`. `journal` must never be
// destroyed.
void KeepJournal(Journal* journal, int rank);

// Does nothing unless this very process has called KeepJournal(). A forked
// child does not inherit that.
void AddToJournal(JournalEntry entry);

// Writes the beginning of a span with a new id when it is constructed, and the
// end when it is destroyed.
class JournalSpan {
 public:
  JournalSpan(JournalEntry::Type type, std::string_view text,
              int64_t number = 0);
  JournalSpan(const JournalSpan&) = delete;
  ~JournalSpan() { AddToJournal({.type = JournalEntry::kEnd, .id = id_}); }

 private:
  int64_t id_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_JOURNAL_H_
