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
#include "lockstep/parallel/sharding_options.h"

namespace lockstep::internal::inline parallel {

// What a sharded unit is doing, and what it may do next.
//
//               ┌─ kForward ──┐    Each action begins in kIdle and returns
//   kIdle ──────┼─ kBackward ─┼──> there, also by an exception. Only a backward
//               └─ kSummoned ─┘    may follow another at once.
//
// In every state but kIdle, the unit's parameters are whole.
enum class UnitState { kIdle, kForward, kBackward, kSummoned };

// What stands behind a Sharded<>. A unit owns the parameters of one module, in
// a FlatParameter, and is a state machine (see UnitState). While it is idle,
// the parameters are this rank's pieces. A forward, a backward or a summon
// calls Enter(), gathers the parameters and points them at the gathered copy.
// Leave() points them back at their pieces.
//
// ForwardScope drives the forward and the backward, and SummonedUnit the
// summon. Every rank of the group must call the functions marked as collective,
// in the same order.
class Unit {
 public:
  // Collective. Shards the parameters of `module` that no unit within it owns.
  static std::shared_ptr<Unit> Make(std::shared_ptr<torch::nn::Module> module,
                                    GroupPtr group,
                                    const ShardingOptions& options);

  torch::nn::Module& module() const { return *module_; }
  FlatParameter& flat() { return *flat_; }
  const GroupPtr& group() const { return group_; }
  const ShardingOptions& options() const { return options_; }

  // Names for error messages, such as `unit 2 ("encoder.0", Linear)` and
  // `encoder.0.weight`.
  std::string Name() const;
  std::string NameOf(size_t parameter) const;

  UnitState state();

  // Throws c10::Error, which names `action`, unless the unit is idle and this
  // thread is in no unit's forward and in no backward.
  void RequireIdle(std::string_view action);

  // Enters the state `next`, or throws c10::Error. Returns a ticket for
  // Leave().
  uint64_t Enter(UnitState next, std::string_view action);
  // Points the parameters at their pieces, and makes the unit idle. Does
  // nothing if the ticket has been used, or the unit has entered a state since.
  void Leave(uint64_t ticket);
  // Lets the next backward end the current one, for when nothing else will end
  // it in time.
  void AllowTakeover() { takeover_allowed_ = true; }
  // Makes the next Leave() free the memory of `whole`.
  void FreeOnLeaving(at::Tensor whole) { to_free_ = std::move(whole); }

  // Collective. With ShardingOptions::check_order, throws unless all ranks are
  // at this `step` of this unit. Call it before each collective of the unit.
  void CheckOrder(std::string_view step) const;

  // Checks the unit's ties and parameters before a forward. If `training`, it
  // is a collective that broadcasts the buffers.
  void PrepareForward(bool training);
  // Collective. Returns the gathered flat tensor that a forward uses.
  at::Tensor GatherForForward();

 private:
  Unit() = default;
  void RequireTiedWeightsGathered() const;
  void LeaveLocked();

  std::shared_ptr<torch::nn::Module> module_;
  GroupPtr group_;
  ShardingOptions options_;
  int64_t number_ = 0;  // The same on all ranks of the group.
  std::string path_;    // Its path within the outermost unit made so far.
  std::optional<FlatParameter> flat_;
  // Weights that the unit's layers use, but that are registered in none of
  // them.
  NamedTensors borrowed_;
  // The gathered tensor of a forward that still awaits its backward. The next
  // forward reuses its memory.
  std::optional<WeakTensor> kept_;

  // Guards the state, because autograd's thread for a GPU may end a failed
  // backward late.
  std::mutex mutex_;
  UnitState state_ = UnitState::kIdle;
  uint64_t ticket_ = 0;
  bool takeover_allowed_ = false;
  at::Tensor to_free_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_H_
