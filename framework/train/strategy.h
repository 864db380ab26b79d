// Where a trainer's ranks come from.

#ifndef LOCKSTEP_TRAIN_STRATEGY_H_
#define LOCKSTEP_TRAIN_STRATEGY_H_

#include <string_view>

namespace lockstep {

enum class Strategy {
  // This process alone.
  kSingle,
  // Ranks that already exist, with one device each: those of torchrun, Slurm,
  // MPI or a test.
  kDdp,
  // On the CPU: kDdp where several ranks exist, and otherwise kDdpSpawn.
  kDdpCpu,
  // Ranks that already exist, one on each node. Each splits its batch among its
  // `devices`, and evaluates on the first.
  kDdp2,
  // Each call launches `devices` workers. In a cluster, each process does, and
  // all those workers form one world.
  kDdpSpawn,
  kDdpFork,
};

// "single", "ddp", "ddp_cpu", "ddp2", "ddp_spawn" or "ddp_fork".
std::string_view NameOf(Strategy strategy);

// The reverse of NameOf(). It accepts any letter case, and ignores spaces,
// hyphens and underscores. Throws std::invalid_argument for an unknown name.
Strategy ParseStrategy(std::string_view name);

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_STRATEGY_H_
