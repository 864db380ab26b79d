// Fully sharded data parallelism. A unit wraps any module, and each rank keeps
// only its shard of that module's parameters, gradients and optimizer state.
//
//   struct NetImpl : torch::nn::Module {
//     explicit NetImpl(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
//       block = register_module("block", lockstep::Sharded(Block(), group));
//       head = register_module("head", torch::nn::Linear(16, 4));
//     }
//     at::Tensor forward(const at::Tensor& x) { return head(block(x)); }
//
//     lockstep::Sharded<Block> block = nullptr;
//     torch::nn::Linear head = nullptr;
//   };
//   TORCH_MODULE(Net);
//
//   lockstep::Sharded net(Net(group), group);  // A unit for the rest: `head`.
//   torch::optim::Adam optimizer(net->parameters());
//   optimizer.zero_grad();
//   torch::mse_loss(net(x), y).backward();     // Averages over the ranks.
//   optimizer.step();
//
// Outside its unit's forward and backward, a parameter is this rank's piece of
// it: one-dimensional, and perhaps empty. "lockstep/parallel/sharded_access.h"
// reaches the whole. Every trainable parameter must lie in a unit, as only
// units average gradients. ClipGradNorm() and the checkpoints throw for one
// that does not.
//
// Every rank of the group must make the same units, and call the same ones in
// the same order, also without grad mode. Each collective blocks for at most
// the group's timeout. Errors are c10::Error. One thread at a time may use a
// model.
//
// Needs neither GoogleTest nor the harness.

#ifndef LOCKSTEP_PARALLEL_SHARDED_H_
#define LOCKSTEP_PARALLEL_SHARDED_H_

#include <cstddef>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

// IWYU pragma: begin_exports
#include "lockstep/parallel/sharded_access.h"
#include "lockstep/parallel/sharding_options.h"
// IWYU pragma: end_exports
#include "lockstep/parallel/internal/tensors_in.h"
#include "lockstep/parallel/internal/unit_module.h"
#include "torch/nn/pimpl.h"

namespace lockstep {

// What a Sharded<> points to.
template <typename Wrapped>
class ShardedBase : public internal::UnitModule {
 public:
  ShardedBase(std::shared_ptr<Wrapped> module,
              c10::intrusive_ptr<c10d::ProcessGroup> group,
              const ShardingOptions& options)
      : UnitModule(module, std::move(group), options),
        module_(std::move(module)) {}

  // Like forward(), for a function `compute` that uses the module in any other
  // way. A gradient may come into the unit only through the result, which has
  // its tensors in tuples, structs, containers or optionals. Keep no view of a
  // parameter in another place, and do not count on a result sharing memory
  // with an input or another result.
  template <typename Function>
  auto Run(Function compute) {
    internal::ForwardScope scope(unit());
    auto result = compute();
    scope.Finish(internal::TensorsIn(result));
    return result;
  }

  Wrapped& module() const { return *module_; }

 private:
  std::shared_ptr<Wrapped> module_;
};

namespace internal::inline parallel {

template <typename Wrapped, typename Signature = void>
class ShardedImpl : public ShardedBase<Wrapped> {
 public:
  using ShardedBase<Wrapped>::ShardedBase;

  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return this->Run([&] {
      return this->module().forward(std::forward<Arguments>(arguments)...);
    });
  }
};

// This form has a forward() that is not a template, which torch::nn::Sequential
// requires.
template <typename Wrapped, typename... Arguments>
class ShardedImpl<Wrapped, std::tuple<Arguments...>>
    : public ShardedBase<Wrapped> {
 public:
  using ShardedBase<Wrapped>::ShardedBase;

  auto forward(Arguments... arguments) {
    return this->Run([&] {
      return this->module().forward(std::forward<Arguments>(arguments)...);
    });
  }
};

template <typename Result, typename Class, typename... Arguments>
std::tuple<Arguments...> ArgumentsOf(Result (Class::*)(Arguments...));
template <typename Result, typename Class, typename... Arguments>
std::tuple<Arguments...> ArgumentsOf(Result (Class::*)(Arguments...) const);

template <typename Wrapped, typename Arguments, size_t... kIndices>
constexpr bool TakesOnly(std::index_sequence<kIndices...> /*indices*/) {
  return requires(Wrapped& module) {
    module.forward(
        std::declval<std::tuple_element_t<kIndices, Arguments>>()...);
  };
}

// `Type` is a tuple of the argument types of Wrapped::forward, if that has no
// overloads and no default arguments. Otherwise it is void.
template <typename Wrapped>
struct SignatureOf {
  using Type = void;
};
template <typename Wrapped>
  requires requires { ArgumentsOf(&Wrapped::forward); }
struct SignatureOf<Wrapped> {
  using All = decltype(ArgumentsOf(&Wrapped::forward));
  static constexpr size_t kFewer =
      std::tuple_size_v<All> - (std::tuple_size_v<All> > 0 ? 1 : 0);
  using Type = std::conditional_t<
      TakesOnly<Wrapped, All>(std::make_index_sequence<kFewer>()), void, All>;
};

template <typename T>
struct Contained {
  using Type = T;
};
template <typename T>
  requires torch::detail::is_module_holder<T>::value
struct Contained<T> {
  using Type = T::ContainedType;
};

template <typename T>
using ImplOf =
    ShardedImpl<typename Contained<T>::Type,
                typename SignatureOf<typename Contained<T>::Type>::Type>;

}  // namespace internal::inline parallel

// A unit, held and called as any module of LibTorch is. `T` is a module's class
// or its holder, such as torch::nn::Linear.
template <typename T>
class Sharded : public torch::nn::ModuleHolder<internal::ImplOf<T>> {
  using Impl = internal::ImplOf<T>;
  using Holder = torch::nn::ModuleHolder<Impl>;
  using Wrapped = internal::Contained<T>::Type;

 public:
  // Takes the parameters and buffers of `module` that no unit within it owns,
  // gives them the values of the group's rank 0, and shards the parameters.
  // Those must be of one dtype and device. If the ranks' modules or options
  // differ, or a tied weight would be used outside its unit, it throws and
  // names them.
  //
  // From then on, call the module through the unit, and keep the unit alive.
  Sharded(std::shared_ptr<Wrapped> module,
          c10::intrusive_ptr<c10d::ProcessGroup> group,
          const ShardingOptions& options = {})
      : Holder(std::make_shared<Impl>(std::move(module), std::move(group),
                                      options)) {}
  Sharded(const torch::nn::ModuleHolder<Wrapped>& module,
          c10::intrusive_ptr<c10d::ProcessGroup> group,
          const ShardingOptions& options = {})
      : Sharded(module.ptr(), std::move(group), options) {}

  // NOLINTBEGIN(google-explicit-constructor): as LibTorch's holders have them.
  Sharded(std::nullptr_t) : Holder(nullptr) {}
  Sharded(std::shared_ptr<Impl> unit) : Holder(std::move(unit)) {}
  // NOLINTEND(google-explicit-constructor)

  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    return (*this)->forward(std::forward<Arguments>(arguments)...);
  }
};

template <typename T>
Sharded(std::shared_ptr<T>, c10::intrusive_ptr<c10d::ProcessGroup>,
        ShardingOptions = {}) -> Sharded<T>;
template <typename T>
  requires torch::detail::is_module_holder<T>::value
Sharded(T, c10::intrusive_ptr<c10d::ProcessGroup>, ShardingOptions = {})
    -> Sharded<T>;

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_SHARDED_H_
