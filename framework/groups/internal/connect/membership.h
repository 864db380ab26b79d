// A rank's store and group, on one machine or several.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CONNECT_MEMBERSHIP_H_
#define LOCKSTEP_GROUPS_INTERNAL_CONNECT_MEMBERSHIP_H_

#include <chrono>
#include <filesystem>
#include <mutex>
#include <string>

#include "absl/time/time.h"
#include "c10/core/Device.h"
#include "lockstep/cluster/cluster.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep::internal::inline groups {

// Serves a TCPStore at the master's address until this process ends. Does
// nothing if this process or its launcher already serves one.
void HostStore(const Cluster& cluster);

// Connects to the TCPStore at `host` and `port`.
c10::intrusive_ptr<c10d::Store> ReachStore(const std::string& host, int port,
                                           std::chrono::milliseconds timeout);

// Connects a rank to its peers on first use. No device or socket is touched
// until group() or store() is called. Every rank must call one of them, and the
// call blocks until all have. This class is thread-safe.
class Membership {
 public:
  struct Options {
    Cluster place;
    // The file of the rendezvous store. If it is empty, the ranks use a
    // TCPStore at the master's address.
    std::filesystem::path store_file;
    // Distinguishes groups that use the master's store at the same time.
    int64_t meeting = 0;
    // The group uses NCCL if this is a GPU, and Gloo otherwise.
    c10::Device device = c10::kCPU;
    // How long to wait for the other ranks, when connecting and in each
    // collective.
    absl::Duration timeout;
    // Whether to wrap the backend with Checked().
    bool checked = false;
  };

  explicit Membership(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }

  const c10::intrusive_ptr<c10d::ProcessGroup>& group();

  // Returns a store for the user. It starts empty, even if earlier memberships
  // used the same address.
  c10::intrusive_ptr<c10d::Store> store();

  // Shuts down an NCCL group. If `orderly` is false, it does not rely on the
  // peers taking part, and peers that are waiting to connect through a file get
  // an error.
  void Leave(bool orderly);

 private:
  const Options options_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_MEMBERSHIP_H_
