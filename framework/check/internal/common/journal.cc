#include "lockstep/check/internal/common/journal.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/own_ids.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline check {
namespace {

// A slot holds one byte with the size of the entry, and then the entry.
constexpr size_t kSlotBytes = 256;

Journal* kept = nullptr;
int kept_rank = 0;
pid_t kept_pid = 0;

// Span ids count down from -1, so that they never equal a call's serial.
std::atomic<int64_t> last_span_id = 0;

std::atomic_ref<uint64_t> CountIn(char* slot) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(slot));
}

}  // namespace

absl::StatusOr<Fd> Journal::Create(int world_size) {
  return SharedMemory::Create("rank-journal",
                              world_size * (1 + kEntriesPerRank) * kSlotBytes);
}

absl::StatusOr<Journal> Journal::Map(const Fd& file, int world_size) {
  LOCKSTEP_ASSIGN_OR_RETURN(
      SharedMemory memory,
      SharedMemory::Map(file, 2 * kSlotBytes * world_size));
  return Journal(std::move(memory), world_size);
}

Journal::Journal(SharedMemory memory, int world_size)
    : memory_(std::move(memory)),
      slots_(memory_.size() / kSlotBytes / world_size) {}

char* Journal::Slot(int rank, size_t index) const {
  return memory_.data() + (rank * slots_ + index) * kSlotBytes;
}

void Journal::Write(int rank, JournalEntry entry) {
  entry.text.resize(std::min(entry.text.size(), kMaxTextBytes));
  std::string bytes;
  bytes.reserve(kSlotBytes);
  AppendBytes(entry, bytes);
  char* const slot = Slot(rank, 1 + CountIn(Slot(rank, 0))++ % (slots_ - 1));
  slot[0] = static_cast<char>(bytes.copy(slot + 1, kSlotBytes - 1));
}

Journal::Page Journal::Read(int rank) const {
  const uint64_t count = CountIn(Slot(rank, 0));
  const uint64_t ring = slots_ - 1;
  Page page{.cut = count > ring};
  for (uint64_t i = count - std::min(count, ring); i < count; ++i) {
    const char* const slot = Slot(rank, 1 + i % ring);
    if (auto entry = FromBytes<JournalEntry>(
            {slot + 1, static_cast<uint8_t>(slot[0])})) {
      page.entries.push_back(*std::move(entry));
    }
  }
  return page;
}

void KeepJournal(Journal* journal, int rank) {
  kept = journal;
  kept_rank = rank;
  kept_pid = OwnPid();
}

void AddToJournal(JournalEntry entry) {
  if (kept == nullptr || kept_pid != OwnPid()) return;
  entry.nanoseconds = absl::ToInt64Nanoseconds(Uptime());
  kept->Write(kept_rank, std::move(entry));
}

JournalSpan::JournalSpan(JournalEntry::Type type, std::string_view text,
                         int64_t number)
    : id_(--last_span_id) {
  AddToJournal(
      {.type = type, .id = id_, .number = number, .text = std::string(text)});
}

}  // namespace lockstep::internal::inline check
