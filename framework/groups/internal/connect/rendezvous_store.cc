#include "lockstep/groups/internal/connect/rendezvous_store.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "lockstep/internal/ipc/doorbell.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"

namespace lockstep::internal::inline groups {
namespace {

// With this number of workers, a FileStore leaves its file in place.
constexpr int kUnknownWorkers = -1;

class RendezvousStore : public c10d::FileStore {
 public:
  RendezvousStore(const std::string& path, Doorbell doorbell)
      : FileStore(path, kUnknownWorkers), doorbell_(std::move(doorbell)) {}

  c10::intrusive_ptr<Store> clone() override {
    return OpenRendezvousStore(getPath(), getTimeout());
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    FileStore::set(key, value);
    doorbell_.Ring();
  }

  std::vector<uint8_t> compareSet(
      const std::string& key, const std::vector<uint8_t>& expected,
      const std::vector<uint8_t>& desired) override {
    std::vector<uint8_t> value = FileStore::compareSet(key, expected, desired);
    doorbell_.Ring();
    return value;
  }

  int64_t add(const std::string& key, int64_t value) override {
    const int64_t sum = FileStore::add(key, value);
    doorbell_.Ring();
    return sum;
  }

  std::vector<uint8_t> get(const std::string& key) override {
    wait({key});
    return FileStore::get(key);
  }

  void wait(const std::vector<std::string>& keys) override {
    wait(keys, getTimeout());
  }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    const absl::Duration limit = timeout == kNoTimeout
                                     ? absl::InfiniteDuration()
                                     : absl::FromChrono(timeout);
    if (doorbell_.WaitUntil([&] { return check(keys); }, limit)) return;
    C10_THROW_ERROR(DistStoreError,
                    "Wait timeout after " + absl::FormatDuration(limit) +
                        " for the keys: " + absl::StrJoin(keys, ", "));
  }

 private:
  const Doorbell doorbell_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> OpenRendezvousStore(
    const std::filesystem::path& path, std::chrono::milliseconds timeout) {
  absl::StatusOr<Doorbell> doorbell = Doorbell::Open(path.native() + ".bell");
  TORCH_CHECK(doorbell.ok(), doorbell.status().message());
  auto store = c10::make_intrusive<RendezvousStore>(path, *std::move(doorbell));
  store->setTimeout(timeout);
  return store;
}

}  // namespace lockstep::internal::inline groups
