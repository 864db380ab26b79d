// The shared memory in which the ranks of a test post their calls and waits,
// for each other and for the supervisor.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_SHARED_CALL_TABLE_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_SHARED_CALL_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/ipc/shared_memory.h"

namespace lockstep::internal::inline check {

// A hash table that maps a key to a list of entries, the oldest first. An entry
// is a byte string; table_entries.h defines what they mean. The table lives in
// a memfd that every process maps. Writers hold one robust process-shared
// mutex, through an Access. The supervisor reads without the lock, and uses a
// version counter to tell whether its copy is consistent.
//
// A rank may die or overwrite this memory at any moment. Entries may then be
// wrong, but no access goes out of bounds and no traversal loops forever. A
// running checksum reveals stray writes.
class SharedCallTable {
 public:
  // The default size. Only pages in use take memory, and the space of a removed
  // entry is reused.
  static constexpr size_t kBytes = size_t{256} << 20;

  // Identifies an entry until it is removed. No entry has the id 0.
  using Id = uint32_t;

  // Creates an empty table to pass to Map(). The file has no name and is not on
  // a disk.
  static absl::StatusOr<Fd> Create(size_t bytes = kBytes);
  static absl::StatusOr<SharedCallTable> Map(const Fd& file);

  // Holds the table's lock, which excludes all other threads and processes.
  class Access {
   public:
    explicit Access(SharedCallTable& table);
    Access(const Access&) = delete;
    ~Access();

    // Returns the new entry's id, or 0 if the table is full.
    Id Add(uint64_t key, std::string_view bytes);
    // Does nothing if `id` is 0.
    void Remove(Id id);

    // Returns the oldest entry with `key`, or 0 if there is none.
    Id First(uint64_t key) const;
    std::vector<Id> All(uint64_t key) const;
    std::string_view Bytes(Id id) const;

    void CountCall();

   private:
    std::unique_lock<std::mutex> own_threads_ = LockOutOwnThreads();
    SharedCallTable& table_;
  };

  // While the result lives, no thread of this process has an Access. The
  // process can then be killed or frozen without blocking other ranks.
  static std::unique_lock<std::mutex> LockOutOwnThreads();

  // The remaining methods take no lock, so that a frozen rank cannot block the
  // reader.

  // Returns a counter that grows with each Access, and is odd during one.
  uint64_t version() const;

  // Returns all entries. They are consistent only if version() was even before
  // the call and is the same after it.
  std::vector<std::string> ReadAll() const;

  // Like ReadAll(), but tries a few times to get a consistent copy, and fails
  // with Unavailable otherwise. Fails with DataLoss if something other than an
  // Access has written to the table.
  absl::StatusOr<std::vector<std::string>> ReadConsistent() const;

  int64_t calls() const;
  size_t bytes_in_use() const;

 private:
  struct Header;
  struct Block;

  explicit SharedCallTable(SharedMemory memory);

  // Returns the checksum of an entry and its key.
  uint64_t Checksum(Id id) const;
  std::vector<std::string> Read(uint64_t& checksum) const;

  size_t units() const;
  // Returns null if `id` is out of bounds.
  Block* At(Id id) const;
  std::string_view BytesAt(Id id) const;
  // Follows a bucket's list until `visit` returns false or `steps` reaches 0.
  template <typename Visit>
  void Walk(Id first, size_t& steps, Visit visit) const;

  SharedMemory memory_;
  Header* header_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_SHARED_CALL_TABLE_H_
