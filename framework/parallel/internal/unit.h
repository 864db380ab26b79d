// One sharded unit: its state, its parameters and its group.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_UNIT_H_
#define LOCKSTEP_PARALLEL_INTERNAL_UNIT_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/parallel/internal/flat_parameter.h"
#include "lockstep/parallel/internal/ownership.h"
#include "lockstep/parallel/internal/unit_state.h"
#include "lockstep/parallel/sharding_options.h"

namespace lockstep::internal::inline parallel {

class Unit {
 public:
  // Collective. Cuts the parameters of `module` that no unit within it has.
  static std::shared_ptr<Unit> Make(std::shared_ptr<torch::nn::Module> module,
                                    GroupPtr group,
                                    const ShardingOptions& options);

  torch::nn::Module& module() const { return *module_; }
  FlatParameter& flat() { return *flat_; }
  const GroupPtr& group() const { return group_; }
  const ShardingOptions& options() const { return options_; }

  // For messages: unit 2 ("encoder.0", a Linear), and "encoder.0.weight".
  std::string Name() const;
  std::string NameOf(size_t parameter) const;

  UnitState state();

  // Throws c10::Error, which names `action`, unless the unit is idle and this
  // thread is in no unit's forward and in no backward.
  void RequireIdle(std::string_view action);

  // Goes to `next`, or throws c10::Error. Returns a ticket for Leave().
  uint64_t Enter(UnitState next, std::string_view action);
  // Points the parameters at their pieces, and is idle. Does nothing if the
  // ticket has been used, or the unit has entered a state since.
  void Leave(uint64_t ticket);
  // Lets the next backward end this one, as nothing else will in time.
  void AllowTakeover() { takeover_allowed_ = true; }
  // What the next Leave() frees.
  void FreeOnLeaving(at::Tensor whole) { to_free_ = std::move(whole); }

  // Collective. Comes before each collective of the unit.
  void CheckOrder(std::string_view step) const;

  // What each forward needs first. Collective if `training`.
  void PrepareForward(bool training);
  // Collective. The whole that a forward uses.
  at::Tensor GatherForForward();

 private:
  Unit() = default;
  void RequireTiedWeightsGathered() const;
  void LeaveLocked();

  std::shared_ptr<torch::nn::Module> module_;
  GroupPtr group_;
  ShardingOptions options_;
  int64_t number_ = 0;  // The same on all ranks of the group.
  std::string path_;    // Within the outermost unit so far.
  std::optional<FlatParameter> flat_;
  // Weights that its layers use, and that are registered in none of them.
  NamedTensors borrowed_;
  // The whole of a forward that awaits its backward, for the next to share.
  std::optional<WeakTensor> kept_;

  // Autograd's thread of a GPU may end a failed backward late.
  std::mutex mutex_;
  UnitState state_ = UnitState::kIdle;
  uint64_t ticket_ = 0;
  bool takeover_allowed_ = false;
  at::Tensor to_free_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_H_
