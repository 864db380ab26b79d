// Wakes other processes when something that they wait for may have changed.

#ifndef LOCKSTEP_INTERNAL_IPC_DOORBELL_H_
#define LOCKSTEP_INTERNAL_IPC_DOORBELL_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep::internal::inline ipc {

// A counter in a shared file, on which processes wait with a futex.
class Doorbell {
 public:
  // All processes on one machine that open the same path share a doorbell. The
  // file is created if necessary.
  static absl::StatusOr<Doorbell> Open(const std::filesystem::path& path);

  // Wakes all waiters. Call it after making the change.
  void Ring() const;

  // Blocks until `done` returns true, testing it now and after every Ring().
  // Returns false if `limit` passes first.
  bool WaitUntil(absl::FunctionRef<bool()> done, absl::Duration limit) const;

 private:
  using Counter = std::atomic<uint32_t>;
  struct Unmap {
    void operator()(Counter* rings) const;
  };

  explicit Doorbell(Counter* rings) : rings_(rings) {}

  std::unique_ptr<Counter, Unmap> rings_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_DOORBELL_H_
