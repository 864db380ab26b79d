// Memory in which the ranks of a test post records, for each other and for the
// supervisor: a map from a key to its records, the oldest first.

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

// A rank may die or scribble at any moment. The records may then be wrong, but
// no access leaves the board and no walk is endless.
class SharedCallTable {
 public:
  // Only the pages in use take memory, and a removed record's room is reused.
  static constexpr size_t kBytes = size_t{256} << 20;

  // Of a record, until it is removed. Never 0.
  using Id = uint32_t;

  // Makes an empty board, for Map(). It has no name and is on no disk.
  static absl::StatusOr<Fd> Create(size_t bytes = kBytes);
  static absl::StatusOr<SharedCallTable> Map(const Fd& file);

  // Shuts out all other threads and processes while it lives.
  class Access {
   public:
    explicit Access(SharedCallTable& table);
    Access(const Access&) = delete;
    ~Access();

    // Returns 0 if the board is full.
    Id Add(uint64_t key, std::string_view bytes);
    // Does nothing for 0.
    void Remove(Id id);

    // The oldest record of `key`, or 0.
    Id First(uint64_t key) const;
    std::vector<Id> All(uint64_t key) const;
    std::string_view Bytes(Id id) const;

    void CountCall();

   private:
    std::unique_lock<std::mutex> own_threads_ = ShutOutOwnThreads();
    SharedCallTable& table_;
  };

  // While the result lives, no thread of this process has an Access, so it can
  // be killed or frozen without harm to the others.
  static std::unique_lock<std::mutex> ShutOutOwnThreads();

  // The rest takes no lock, so that a frozen rank cannot hold up its reader.

  // Grows with each Access, and is odd during one.
  uint64_t version() const;

  // All records. They fit together if version() was even and has not changed.
  std::vector<std::string> ReadAll() const;

  // The same if they did fit together, within a few attempts. Fails with
  // DataLoss if something other than an Access has written to the board.
  absl::StatusOr<std::vector<std::string>> ReadAtRest() const;

  int64_t calls() const;
  size_t bytes_in_use() const;

 private:
  struct Header;
  struct Block;

  explicit SharedCallTable(SharedMemory memory);

  // Of the record and its key.
  uint64_t Checksum(Id id) const;
  std::vector<std::string> Read(uint64_t& checksum) const;

  size_t units() const;
  // Null unless `id` can be a record's.
  Block* At(Id id) const;
  std::string_view BytesAt(Id id) const;
  // Stops when `visit` returns false, or `steps` are used up.
  template <typename Visit>
  void Walk(Id first, size_t& steps, Visit visit) const;

  SharedMemory memory_;
  Header* header_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_SHARED_CALL_TABLE_H_
