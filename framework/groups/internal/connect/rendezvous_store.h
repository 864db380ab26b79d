// The store through which ranks on one machine meet.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CONNECT_RENDEZVOUS_STORE_H_
#define LOCKSTEP_GROUPS_INTERNAL_CONNECT_RENDEZVOUS_STORE_H_

#include <chrono>
#include <filesystem>

#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep::internal::inline groups {

// Opens a c10d::FileStore whose waiters wake as soon as a key is set. The
// standard one polls every 10 ms. The store never removes its files: the owner
// of the directory does that when all ranks are gone.
c10::intrusive_ptr<c10d::Store> OpenRendezvousStore(
    const std::filesystem::path& path, std::chrono::milliseconds timeout);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_RENDEZVOUS_STORE_H_
