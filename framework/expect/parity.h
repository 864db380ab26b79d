// Checks that distributed training does what one process does.
//
//   at::Tensor Loss(Net& net, const lockstep::Batch& batch) {
//     return torch::mse_loss(net(batch[0]), batch[1]);
//   }
//
//   at::Tensor Step(Net& net, const lockstep::Batch& batch) {
//     const at::Tensor loss = Loss(net, lockstep::OwnRows(batch));
//     loss.backward();
//     AverageGradients(net);  // The code under test.
//     return loss;
//   }
//
//   EXPECT_PARITY([] { return Net(); }, {x, y}, Loss, Step);
//
// The arguments are:
//
//   factory      Returns a new plain model, as a holder or a shared_ptr. All
//                models get the values of the lowest rank's first.
//   batch        The whole batch for every step, or a function that is given
//                the number of each step, from 0, and returns its batch. All
//                ranks get that of the lowest rank.
//   loss         (model, batch) -> the loss in one process. It must not
//                communicate. It may be called several times in a step, also
//                with only some of the batch's rows.
//   distributed  Your step: (model, batch) -> loss, as Scheme::step. Or a
//                set-up, called once: (model) -> a Scheme, or just its step.
//   options      ParityOptions, if any.
//
// In each step the lowest rank also runs the reference, and compares the loss,
// the gradients, the buffers and the updated parameters, by name. The reference
// then goes on from the ranks' values, so that rounding does not pile up.
//
// The check runs in the ranks of a test. Each rank in ParityOptions::ranks, by
// default all, must make the call. It blocks until all are done or the test's
// deadline passes, and fails on all alike. It never uses a process group
// itself.

#ifndef LOCKSTEP_EXPECT_PARITY_H_
#define LOCKSTEP_EXPECT_PARITY_H_

#include <concepts>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/expect/group.h"
#include "lockstep/expect/internal/check_macro.h"
#include "lockstep/parallel/tensor_types.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn
namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

#define EXPECT_PARITY(...)                            \
  EXPECT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckParity(__VA_ARGS__))
#define ASSERT_PARITY(...)                            \
  ASSERT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckParity(__VA_ARGS__))

namespace lockstep {

// Returns this rank's rows of each tensor, as tensor_split() divides them among
// `group`, or among all ranks. A scalar is left as it is. It does not
// communicate. If it gives several ranks equal rows throughout a parity check,
// they would pass without communicating, so that check fails with an `error`.
Batch OwnRows(const Batch& batch,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group = {});

// A way to train on several ranks. Only `step` must be set.
struct Scheme {
  // Gets the whole batch, runs forward and backward, and leaves the gradients
  // as the optimizer is to see them. Returns a loss whose mean over the ranks
  // is that of the whole batch. A rank that has none returns an undefined
  // tensor.
  std::function<at::Tensor(const Batch&)> step;

  // The model that is trained, if it is not the one that the set-up was given.
  // It may lack tensors that other ranks have, and may contain sharded units.
  std::shared_ptr<torch::nn::Module> model;
  // Whether the check copies the given model's values into `model` after the
  // set-up. Turn it off if the set-up copies them itself, as one with master
  // weights must.
  bool fill_model = true;

  // Returns this rank's part of `whole`, or all of it for a tensor that is not
  // split. It may only pick elements, as chunk(), narrow(), t() and cat() do,
  // because `whole` holds the elements' positions and not their values. Pad
  // with -1.
  using Part = std::function<at::Tensor(const std::string& name,
                                        const at::Tensor& whole)>;
  // Set this if the scheme splits parameters and buffers among the ranks.
  Part part;

  // Your own optimizer step, which must then also clear the gradients. It must
  // do what ParityOptions::optimizer does.
  std::function<void()> update;

  // The gradients after `step`, by name, if they are not in grad(). One that is
  // missing counts as zero.
  std::function<std::map<std::string, at::Tensor>()> gradients;
  // Set this if the gradients are split in another way than the parameters. A
  // rank's part may be empty.
  Part gradient_part;

  // Returns the given model's name for a parameter or a buffer of `model`. Set
  // it if they differ, as when each stage of a pipeline numbers its layers from
  // 0. The other functions here use the names of `model`.
  std::function<std::string(const std::string& name)> plain_name;
};

struct ParityOptions {
  int steps = 3;
  // Makes the optimizer, for both the reference and the ranks. The default is
  // SGD, with a learning rate of 0.01 and a momentum of 0.9.
  std::function<std::shared_ptr<torch::optim::Optimizer>(
      const std::vector<at::Tensor>& parameters)>
      optimizer;
  // What the reference does to its gradients before they are compared, such as
  // to clip them.
  std::function<void(torch::nn::Module&)> after_backward;
  // The coarsest dtype that the scheme computes or sends, if that is not the
  // model's own: for autocast, or compressed gradients.
  std::optional<at::ScalarType> precision;
  Among ranks;
  // Buffers that are meant to differ from those of one process, such as
  // statistics that each rank keeps of its own rows. "running_mean" stands for
  // that name, and for all that end in ".running_mean".
  std::vector<std::string> ignored_buffers;
};

namespace internal::inline expect {

using ModulePtr = std::shared_ptr<torch::nn::Module>;

// The `batch` argument in either of its forms.
class Batches {
 public:
  // NOLINTBEGIN(google-explicit-constructor): each is written as an argument.
  Batches(std::initializer_list<at::Tensor> batch) : Batches(Batch(batch)) {}
  Batches(Batch batch)
      : of_step_([batch = std::move(batch)](int) { return batch; }) {}
  template <std::invocable<int> Function>
  Batches(Function of_step) : of_step_(std::move(of_step)) {}
  template <std::invocable Function>
  Batches(Function next) : of_step_([next](int) mutable { return next(); }) {}
  // NOLINTEND(google-explicit-constructor)

  Batch operator[](int step) const { return of_step_(step); }

 private:
  std::function<Batch(int)> of_step_;
};

// A new model, and the user's functions bound to it.
struct BoundModel {
  ModulePtr module;
  std::function<at::Tensor(const Batch&)> loss;
  std::function<Scheme()> distribute;
};

CheckResult RunParity(const std::function<BoundModel()>& make,
                      const Batches& batches, const ParityOptions& options);

template <typename Model, typename Distributed>
Scheme SchemeOf(Model& model, Distributed& distributed) {
  if constexpr (std::is_invocable_v<Distributed&, Model&, const Batch&>) {
    return {
        .step = [&](const Batch& batch) { return distributed(model, batch); }};
  } else if constexpr (std::is_same_v<
                           std::invoke_result_t<Distributed&, Model&>,
                           Scheme>) {
    return distributed(model);
  } else {
    // The step may not be copyable, which std::function requires.
    auto step = std::make_shared<std::invoke_result_t<Distributed&, Model&>>(
        distributed(model));
    return {.step = [step](const Batch& batch) { return (*step)(batch); }};
  }
}

template <typename Factory, typename Loss, typename Distributed>
CheckResult CheckParity(Factory factory, const Batches& batches, Loss loss,
                        Distributed distributed,
                        const ParityOptions& options = {}) {
  const auto make = [&] {
    const auto model = std::make_shared<decltype(factory())>(factory());
    BoundModel bound = {
        .loss = [model,
                 &loss](const Batch& rows) { return loss(*model, rows); },
        .distribute = [model,
                       &distributed] { return SchemeOf(*model, distributed); }};
    if constexpr (requires { model->ptr(); }) {
      bound.module = model->ptr();
    } else {
      bound.module = *model;
    }
    return bound;
  };
  return RunParity(make, batches, options);
}

}  // namespace internal::inline expect
}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_PARITY_H_
