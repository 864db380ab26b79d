// What a strategy comes to in a given cluster.

#ifndef LOCKSTEP_TRAIN_INTERNAL_LAYOUT_H_
#define LOCKSTEP_TRAIN_INTERNAL_LAYOUT_H_

#include <optional>
#include <vector>

#include "lockstep/cluster/cluster.h"
#include "lockstep/launch/start_method.h"
#include "lockstep/train/strategy.h"

namespace lockstep::internal::inline train {

struct Layout {
  Cluster cluster;
  // How workers are launched, or empty if this process is a rank itself.
  std::optional<StartMethod> start;
  // One for each worker, or for each replica in this process.
  int devices = 1;
  std::vector<int> gpus;  // Those devices. Empty for the CPU.
};

// `gpus` is how many the machine has, or empty for the CPU. Throws
// std::invalid_argument, and says what to change.
Layout LayOut(Strategy strategy, int devices, std::optional<int> gpus,
              const Cluster& cluster);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_LAYOUT_H_
