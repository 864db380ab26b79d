#include "lockstep/check/internal/common/shared_call_table.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstring>
#include <functional>

#include "absl/status/status.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline check {
namespace {

// Memory is allocated in units of this many bytes. An id is an offset in units,
// and the size of a block in units is a power of two.
constexpr size_t kUnit = 64;
constexpr size_t kBuckets = 1024;
constexpr size_t kSizeClasses = 32;

constexpr uint64_t kMagic = 0x4c6f636b73746570;
constexpr int kReadAttempts = 5;

}  // namespace

struct alignas(kUnit) SharedCallTable::Header {
  struct Bucket {
    Id first;
    Id last;
  };

  uint64_t magic;
  pthread_mutex_t mutex;
  std::atomic<uint64_t> version;
  // The sum of kMagic and the checksums of all entries. Once an entry has been
  // overwritten, the sum stays wrong even after the entry is removed.
  uint64_t checksum;
  uint64_t half_done;  // kMagic once a process has died within an Access.
  int64_t calls;
  Id unused;  // The start of the space that has never been allocated.
  Id free[kSizeClasses];
  Bucket buckets[kBuckets];
};

// The header of an entry. The entry's bytes follow it.
struct SharedCallTable::Block {
  static unsigned SizeClass(size_t size) {
    return std::bit_width((sizeof(Block) + size - 1) / kUnit);
  }

  uint64_t key;
  Id next;
  Id previous;
  uint32_t size;
};

absl::StatusOr<Fd> SharedCallTable::Create(size_t bytes) {
  LOCKSTEP_ASSIGN_OR_RETURN(Fd file, SharedMemory::Create("call-table", bytes));
  LOCKSTEP_ASSIGN_OR_RETURN(const SharedCallTable table, Map(file));
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&table.header_->mutex, &attributes);
  if (errno != 0) return absl::ErrnoToStatus(errno, "cannot make a lock");
  table.header_->magic = table.header_->checksum = kMagic;
  table.header_->unused = sizeof(Header) / kUnit;
  return file;
}

absl::StatusOr<SharedCallTable> SharedCallTable::Map(const Fd& file) {
  LOCKSTEP_ASSIGN_OR_RETURN(SharedMemory memory,
                            SharedMemory::Map(file, sizeof(Header)));
  return SharedCallTable(std::move(memory));
}

SharedCallTable::SharedCallTable(SharedMemory memory)
    : memory_(std::move(memory)),
      header_(reinterpret_cast<Header*>(memory_.data())) {}

size_t SharedCallTable::units() const { return memory_.size() / kUnit; }

SharedCallTable::Block* SharedCallTable::At(Id id) const {
  if (id < sizeof(Header) / kUnit || id >= units()) return nullptr;
  return reinterpret_cast<Block*>(memory_.data() + id * kUnit);
}

std::string_view SharedCallTable::BytesAt(Id id) const {
  const Block* block = At(id);
  if (block == nullptr) return {};
  const size_t size = block->size;
  if (sizeof(Block) + size > (units() - id) * kUnit) return {};
  return {reinterpret_cast<const char*>(block + 1), size};
}

template <typename Visit>
void SharedCallTable::Walk(Id first, size_t& steps, Visit visit) const {
  for (Id id = first; At(id) != nullptr && steps > 0; id = At(id)->next) {
    --steps;
    if (!visit(id)) return;
  }
}

uint64_t SharedCallTable::version() const {
  std::atomic_thread_fence(std::memory_order_acquire);
  return header_->version;
}

uint64_t SharedCallTable::Checksum(Id id) const {
  // Abseil's hash differs from process to process.
  return At(id)->key ^ std::hash<std::string_view>()(BytesAt(id));
}

absl::StatusOr<std::vector<std::string>> SharedCallTable::ReadConsistent()
    const {
  bool intact = header_->magic == kMagic;
  for (int i = 0; i < kReadAttempts && intact; ++i) {
    const uint64_t before = version();
    if (before % 2 != 0) continue;
    uint64_t checksum = kMagic;
    std::vector<std::string> entries = Read(checksum);
    const bool fits =
        checksum == header_->checksum || header_->half_done == kMagic;
    if (version() != before) continue;
    if (fits) return entries;
    intact = false;
  }
  if (intact) return absl::UnavailableError("the call table is in use");
  return absl::DataLossError(
      "a rank has overwritten the checker's records, which are in its memory. "
      "Look for a stray write, with AddressSanitizer or valgrind");
}

std::vector<std::string> SharedCallTable::ReadAll() const {
  uint64_t ignored = 0;
  return Read(ignored);
}

std::vector<std::string> SharedCallTable::Read(uint64_t& checksum) const {
  std::vector<std::string> entries;
  size_t room = bytes_in_use();
  size_t steps = room / kUnit;
  for (const Header::Bucket& bucket : header_->buckets) {
    Walk(bucket.first, steps, [&](Id id) {
      const std::string_view bytes = BytesAt(id);
      if (bytes.size() > room) return false;
      room -= bytes.size();
      entries.emplace_back(bytes);
      checksum += Checksum(id);
      return true;
    });
  }
  return entries;
}

int64_t SharedCallTable::calls() const { return header_->calls; }

size_t SharedCallTable::bytes_in_use() const {
  return std::min<size_t>(header_->unused, units()) * kUnit;
}

std::unique_lock<std::mutex> SharedCallTable::LockOutOwnThreads() {
  // A forked worker must not inherit the lock from another thread.
  struct Lock {
    std::mutex mutex;
  };
  return std::unique_lock(ProcessLocal<Lock>().mutex);
}

SharedCallTable::Access::Access(SharedCallTable& table) : table_(table) {
  Header& header = *table_.header_;
  // If the lock's holder has died, the test fails anyway, so we need not repair
  // what it left half done.
  if (pthread_mutex_lock(&header.mutex) == EOWNERDEAD) {
    pthread_mutex_consistent(&header.mutex);
    header.half_done = kMagic;
  }
  header.version |= 1;
}

SharedCallTable::Access::~Access() {
  ++table_.header_->version;
  pthread_mutex_unlock(&table_.header_->mutex);
}

SharedCallTable::Id SharedCallTable::Access::Add(uint64_t key,
                                                 std::string_view bytes) {
  Header& header = *table_.header_;
  const unsigned size_class = Block::SizeClass(bytes.size());
  if (size_class >= kSizeClasses) return 0;
  const bool reused = header.free[size_class] != 0;
  const Id id = reused ? header.free[size_class] : header.unused;
  const size_t end = id + (size_t{1} << size_class);
  Block* const block = table_.At(id);
  if (block == nullptr || end > table_.units()) return 0;
  if (reused) {
    header.free[size_class] = block->next;
  } else {
    header.unused = end;
  }

  Header::Bucket& bucket = header.buckets[key % kBuckets];
  *block = {.key = key,
            .previous = bucket.last,
            .size = static_cast<uint32_t>(bytes.size())};
  std::ranges::copy(bytes, reinterpret_cast<char*>(block + 1));
  Block* const last = table_.At(bucket.last);
  (last != nullptr ? last->next : bucket.first) = id;
  bucket.last = id;
  header.checksum += table_.Checksum(id);
  return id;
}

void SharedCallTable::Access::Remove(Id id) {
  Header& header = *table_.header_;
  Block* const block = table_.At(id);
  if (block == nullptr) return;
  header.checksum -= table_.Checksum(id);
  Header::Bucket& bucket = header.buckets[block->key % kBuckets];
  Block* const previous = table_.At(block->previous);
  Block* const next = table_.At(block->next);
  (previous != nullptr ? previous->next : bucket.first) = block->next;
  (next != nullptr ? next->previous : bucket.last) = block->previous;
  block->next = std::exchange(header.free[Block::SizeClass(block->size)], id);
}

SharedCallTable::Id SharedCallTable::Access::First(uint64_t key) const {
  Id found = 0;
  size_t steps = table_.units();
  table_.Walk(table_.header_->buckets[key % kBuckets].first, steps, [&](Id id) {
    if (table_.At(id)->key == key) found = id;
    return found == 0;
  });
  return found;
}

std::vector<SharedCallTable::Id> SharedCallTable::Access::All(
    uint64_t key) const {
  std::vector<Id> found;
  size_t steps = table_.units();
  table_.Walk(table_.header_->buckets[key % kBuckets].first, steps, [&](Id id) {
    if (table_.At(id)->key == key) found.push_back(id);
    return true;
  });
  return found;
}

std::string_view SharedCallTable::Access::Bytes(Id id) const {
  return table_.BytesAt(id);
}

void SharedCallTable::Access::CountCall() { ++table_.header_->calls; }

}  // namespace lockstep::internal::inline check
