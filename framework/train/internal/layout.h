// Works out the processes and devices that a strategy uses in a given cluster.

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
  // The number of devices: one for each worker, or for each replica in this
  // process.
  int devices = 1;
  std::vector<int> gpus;  // The indices of those devices. Empty for the CPU.
};

// `gpus` is how many GPUs the machine has, or empty to use the CPU. Throws
// std::invalid_argument, which says what to change, if the strategy does not
// fit.
Layout LayOut(Strategy strategy, int devices, std::optional<int> gpus,
              const Cluster& cluster);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_LAYOUT_H_
