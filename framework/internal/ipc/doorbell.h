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

class Doorbell {
 public:
  // All who open one path, on one machine, share a bell. Creates the file.
  static absl::StatusOr<Doorbell> Open(const std::filesystem::path& path);

  // Call after the change.
  void Ring() const;

  // Tests `done` now and after every ring. Returns false after `limit`.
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
