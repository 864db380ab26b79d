#include "lockstep/harness/rank.h"

#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/protocol.h"
#include "lockstep/harness/rank_link.h"

namespace lockstep {
namespace {

// The reply has a channel of its own, so another thread may wait in Sync().
absl::StatusOr<int> RequestPort(int index) {
  auto ends = internal::Channel::MakePair();
  if (!ends.ok()) return ends.status();
  internal::Tell(internal::kPortRequest, index, {}, {ends->second.fd()});
  ends->second.Close();
  const auto received = ends->first.Receive();
  if (!received.ok()) return received.status();
  const std::optional<internal::Message>& reply = *received;
  if (reply && reply->number != 0) return static_cast<int>(reply->number);
  return absl::UnavailableError(reply ? reply->text(0) : "no reply");
}

}  // namespace

bool InRank() { return internal::RankLinkIsOpen(); }

int Rank() { return internal::AssignmentFor("Rank()").rank; }

int WorldSize() { return internal::AssignmentFor("WorldSize()").world_size; }

void Sync() { internal::Barrier("Sync()"); }

std::filesystem::path SharedDir() {
  return internal::SharedDirIn(internal::AssignmentFor("SharedDir()").dir);
}

int Port(int index) {
  internal::AssignmentFor("Port()");
  if (index < 0 || index >= kMaxPorts) {
    throw std::out_of_range(absl::StrCat("lockstep::Port(", index,
                                         "): the index must be from 0 to ",
                                         kMaxPorts - 1));
  }
  const absl::StatusOr<int> port = RequestPort(index);
  if (!port.ok()) {
    throw std::runtime_error(
        absl::StrCat("lockstep::Port(", index, "): ", port.status().message()));
  }
  return *port;
}

uint64_t Seed() { return internal::AssignmentFor("Seed()").seed; }

}  // namespace lockstep
