// How a unit of "lockstep/parallel/sharded.h" is sharded.

#ifndef LOCKSTEP_PARALLEL_SHARDING_OPTIONS_H_
#define LOCKSTEP_PARALLEL_SHARDING_OPTIONS_H_

#include <array>
#include <cstddef>
#include <ostream>

namespace lockstep {

enum class Sharding {
  // Parameters, gradients and optimizer state are cut. The parameters are whole
  // only during the unit's forward, and again during its backward.
  kFull,
  // The same, but they stay whole from the forward until the backward. That
  // saves a gather and costs the memory.
  kGradientsAndOptimizer,
  // Nothing is cut. Gradients are averaged, as in DistributedDataParallel.
  // The parameters are always whole, so nothing stops a use outside the unit,
  // whose gradient is not averaged.
  kNone,
};

// "full", "gradients_and_optimizer" or "none".
inline std::ostream& operator<<(std::ostream& out, Sharding sharding) {
  constexpr std::array kNames = {"full", "gradients_and_optimizer", "none"};
  return out << kNames.at(static_cast<size_t>(sharding));
}

struct ShardingOptions {
  Sharding sharding = Sharding::kFull;
  // Whether each forward in grad mode begins with rank 0's buffers.
  bool broadcast_buffers = true;
  // Whether the ranks make sure, before each collective, that all are at the
  // same unit. It costs a gather of 8 bytes, and on NCCL a wait for the GPU.
  // Without it, ranks that differ can mix up two units of one size unnoticed.
  bool check_order = true;
};

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_SHARDING_OPTIONS_H_
