// The part of a Sharded<> that does not depend on the module's type.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_UNIT_MODULE_H_
#define LOCKSTEP_PARALLEL_INTERNAL_UNIT_MODULE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <vector>

#include "lockstep/parallel/sharding_options.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/nn/module.h"

namespace lockstep::internal::inline parallel {

class Unit;

class UnitModule : public torch::nn::Module {
 public:
  UnitModule(std::shared_ptr<torch::nn::Module> module,
             c10::intrusive_ptr<c10d::ProcessGroup> group,
             const ShardingOptions& options);

  const std::shared_ptr<Unit>& unit() const { return unit_; }

  // NOLINTBEGIN(google-default-arguments): they are those of the base.
  void to(torch::Device device, torch::Dtype dtype,
          bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;

  // These throw unless the parameters are whole. They use the plain model's
  // names, without this wrapper.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  std::shared_ptr<Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override;
  // NOLINTEND(google-default-arguments)
  void pretty_print(std::ostream& out) const override;

 private:
  void clone_(Module& other,
              const std::optional<torch::Device>& device) override;

  template <typename... Arguments>
  void Convert(Arguments... arguments);
  void RequireWhole(const char* action) const;

  std::shared_ptr<Unit> unit_;
};

// One forward of a unit, whose parameters are whole while this lives. LibTorch
// has no forward hooks, so the scope puts two nodes of its own into autograd's
// graph. The constructor gathers the parameters and adds the node before the
// module, whose backward averages the gradients. Finish() adds the node after
// the module, whose backward gathers the parameters again. forward_scope.cc has
// a diagram.
class ForwardScope {
 public:
  explicit ForwardScope(std::shared_ptr<Unit> unit);
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;
  ~ForwardScope();

  // Replaces the results with equal tensors whose backward runs those two
  // nodes.
  void Finish(const std::vector<at::Tensor*>& results);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_MODULE_H_
