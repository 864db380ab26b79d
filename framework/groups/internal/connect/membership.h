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

// Serves a TCPStore at the master's address until this process ends, unless it
// or its launcher does so already.
void HostStore(const Cluster& cluster);

// A client of the TCPStore at that address.
c10::intrusive_ptr<c10d::Store> ReachStore(const std::string& host, int port,
                                           std::chrono::milliseconds timeout);

// Touches no device and no socket before it is asked for its store or group.
// Every rank must ask, and blocks until all have. Thread-safe.
class Membership {
 public:
  struct Options {
    Cluster place;
    // Where the ranks meet. If empty, they do so at the master's address.
    std::filesystem::path store_file;
    // Tells apart the groups that meet at the master's address at one time.
    int64_t meeting = 0;
    // NCCL for a GPU, otherwise Gloo.
    c10::Device device = c10::kCPU;
    // How long to wait for the other ranks, at first and in each collective.
    absl::Duration timeout;
    // Whether this process's checker, if it has one, is to see the calls.
    bool checked = false;
  };

  explicit Membership(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }

  const c10::intrusive_ptr<c10d::ProcessGroup>& group();

  // Empty at first, also where earlier memberships met at the same address.
  c10::intrusive_ptr<c10d::Store> store();

  // Ends an NCCL group. Unless `orderly`, peers may not take part, and those
  // that wait to connect through a file get an error.
  void Leave(bool orderly);

 private:
  const Options options_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_MEMBERSHIP_H_
