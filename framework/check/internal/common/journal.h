// When each rank did what, for a timeline. It is in shared memory, so it
// outlives a rank that dies, and it keeps only each rank's last entries.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_JOURNAL_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_JOURNAL_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/ipc/shared_memory.h"

namespace lockstep::internal::inline check {

struct JournalEntry {
  enum Type : uint8_t {
    // Each of these begins something that lasts until the end with its `id`.
    kCall,     // The id is its serial.
    kBarrier,  // Of the harness.
    kStep,     // Such as the test body.

    kEnd,
    kGivenUp,  // The end of a call that failed or was abandoned.
    kMet,  // Call `id` and call `number` of `peer` are a send and its receive.
    kPoint,  // A FaultPoint().
  };

  Type type = kStep;
  int64_t nanoseconds = 0;  // An Uptime(). AddToJournal() sets it.
  int64_t id = 0;
  // Beginnings with the same pair of these belong together, unless `number` is
  // 0.
  uint64_t group = 0;
  int64_t number = 0;
  int64_t ordinal = 0;  // See Call.
  int peer = 0;
  std::string text;  // Cut at kMaxTextBytes.
};

class Journal {
 public:
  static constexpr size_t kEntriesPerRank = 4095;
  static constexpr size_t kMaxTextBytes = 200;

  static absl::StatusOr<Fd> Create(int world_size);
  static absl::StatusOr<Journal> Map(const Fd& file, int world_size);

  // Takes no lock, and is safe from several threads.
  void Write(int rank, JournalEntry entry);

  struct Page {
    std::vector<JournalEntry>
        entries;       // The oldest first, without damaged ones.
    bool cut = false;  // Whether older ones were dropped.
  };
  Page Read(int rank) const;

 private:
  Journal(SharedMemory memory, int world_size);

  // A rank's first slot counts its entries. The others are a ring.
  char* Slot(int rank, size_t index) const;

  SharedMemory memory_;
  size_t slots_;  // Of each rank.
};

// Makes this process write as `rank`. `journal` must never die.
void KeepJournal(Journal* journal, int rank);

// Does nothing in any other process, its forks included.
void AddToJournal(JournalEntry entry);

// Enters a beginning with a new id, and its end.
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
