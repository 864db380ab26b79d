// The ways in which a ProcessGroupNCCL can be connected.

#ifndef LOCKSTEP_CHECK_NCCL_MODE_H_
#define LOCKSTEP_CHECK_NCCL_MODE_H_

#include <cstdint>

namespace lockstep {

enum class NcclMode : uint8_t {
  // The program must be safe in both of the modes below.
  kLazyAndEager,
  // As any plain ProcessGroupNCCL. The group's communicator is made at its
  // first collective or batch. Unbatched sends and receives get a communicator
  // and a stream for each pair of ranks.
  kLazy,
  // As after eagerConnectSingleDevice(). All calls share the group's one
  // communicator and stream.
  kEager,
};

}  // namespace lockstep

#endif  // LOCKSTEP_CHECK_NCCL_MODE_H_
