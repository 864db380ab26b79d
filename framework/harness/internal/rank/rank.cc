#include "lockstep/harness/rank.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/rank/rank_link.h"

namespace lockstep {

bool InRank() { return internal::RankLinkIsOpen(); }

int Rank() { return internal::AssignmentFor("Rank()").rank; }

int WorldSize() { return internal::AssignmentFor("WorldSize()").world_size; }

int Phase() { return internal::AssignmentFor("Phase()").history.phase; }

int Restarts() {
  return internal::AssignmentFor("Restarts()").history.restarts;
}

void Sync() {
  internal::Barrier("Sync()");
  internal::ActiveInjector()->Pass(internal::MomentKind::kAfterSync);
}

std::filesystem::path SharedDir() {
  const internal::Assignment& own = internal::AssignmentFor("SharedDir()");
  internal::NoteUseOfCaseState();
  return internal::SharedDirIn(own.history.dir.empty() ? own.common_dir
                                                       : own.history.dir);
}

int Port(int index) {
  internal::AssignmentFor("Port()");
  if (index < 0 || index >= kMaxPorts) {
    throw std::out_of_range(absl::StrCat("lockstep::Port(", index,
                                         "): the index must be from 0 to ",
                                         kMaxPorts - 1));
  }
  const absl::StatusOr<int> port = internal::RequestPort(index);
  if (!port.ok()) {
    throw std::runtime_error(
        absl::StrCat("lockstep::Port(", index, "): ", port.status().message()));
  }
  return *port;
}

uint64_t Seed() { return internal::AssignmentFor("Seed()").seed; }

}  // namespace lockstep
