// Checks that distributed inference gives what one process gives.
//
//   const at::Tensor output = RowParallelLinear(x, weight, bias, Group());
//   EXPECT_OUTPUT_PARITY(output, {x, weight, bias}, [](const Batch& in) {
//     return at::linear(in[0], in[1], in[2]);
//   });
//   EXPECT_OUTPUT_PARITY(own_logits, {tokens}, whole_model, {.split_dim = -1});
//
// The arguments are:
//
//   output      What the code under test has computed on this rank: a tensor,
//               or a vector or tuple of several. A rank that lacks an output,
//               as an early stage of a pipeline does, gives an undefined
//               tensor.
//   inputs      A Batch that is the same on all ranks. Whole weights may be
//               among them.
//   reference   A function from such a Batch to the whole outputs. Or a module
//               in evaluation mode, with the same weights on all ranks, whose
//               forward() takes the inputs as up to four arguments.
//   options     OutputParityOptions, if any.
//
// The lowest rank runs the reference in the inputs' dtypes, and in float64. The
// ranks may be a few times as far from the second result as the first one is,
// so there is no tolerance to set. The reference may run some dozens of times,
// also with the last bits of the inputs changed. It must not communicate or
// keep state. No other thread may use its module meanwhile.
//
// The check runs in the ranks of a test. Each rank in
// OutputParityOptions::ranks, by default all, must make the call. It blocks
// until all are done, and fails on all alike. It never uses a process group.

#ifndef LOCKSTEP_EXPECT_OUTPUT_PARITY_H_
#define LOCKSTEP_EXPECT_OUTPUT_PARITY_H_

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <tuple>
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

#define EXPECT_OUTPUT_PARITY(...)                     \
  EXPECT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckOutputParity(__VA_ARGS__))
#define ASSERT_OUTPUT_PARITY(...)                     \
  ASSERT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckOutputParity(__VA_ARGS__))

namespace lockstep {

struct OutputParityOptions {
  // Set this if each rank has a slice of each output, and joining the slices
  // along this dimension, in the order of `ranks`, gives the whole. They may
  // differ in size.
  std::optional<int64_t> split_dim;
  // Set this for any other split. It returns this rank's part of the output
  // with that index. It may only pick elements, as chunk() and index_select()
  // do, because `whole` holds the elements' positions. Pad with -1.
  std::function<at::Tensor(int output, const at::Tensor& whole)> part;
  // The module that a reference function uses, if any. It is compared between
  // the ranks and converted to float64, as the inputs are.
  std::shared_ptr<torch::nn::Module> model;
  // The coarsest dtype that the ranks compute or send, if that is coarser than
  // those of the inputs.
  std::optional<at::ScalarType> precision;
  Among ranks;
};

namespace internal::inline expect {

// One output or several, in any of their forms.
struct Outputs {
  // NOLINTBEGIN(google-explicit-constructor): each is written as an argument.
  Outputs(at::Tensor tensor) : tensors{std::move(tensor)} {}
  Outputs(std::initializer_list<at::Tensor> list) : tensors(list) {}
  Outputs(std::vector<at::Tensor> list) : tensors(std::move(list)) {}
  Outputs(const std::pair<at::Tensor, at::Tensor>& pair)
      : tensors{pair.first, pair.second} {}
  template <std::convertible_to<const at::Tensor&>... Tensors>
  Outputs(const std::tuple<Tensors...>& tuple)
      : tensors(std::apply(
            [](const auto&... each) {
              return std::vector<at::Tensor>{each...};
            },
            tuple)) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<at::Tensor> tensors;
};

using ReferenceFunction = std::function<Outputs(const Batch&)>;

CheckResult RunOutputParity(const Outputs& outputs, const Batch& inputs,
                            const ReferenceFunction& reference,
                            const OutputParityOptions& options);

// Calls the module's forward() with `taken` and the remaining `inputs`.
template <typename Module, typename... Taken>
Outputs CallForward(Module& module, const Batch& inputs,
                    const Taken&... taken) {
  constexpr size_t kMaxArguments = 4;
  if constexpr (sizeof...(Taken) > 0 &&
                requires { module.forward(taken...); }) {
    if (inputs.size() == sizeof...(Taken)) return module.forward(taken...);
  }
  if constexpr (sizeof...(Taken) < kMaxArguments) {
    if (inputs.size() > sizeof...(Taken))
      return CallForward(module, inputs, taken..., inputs[sizeof...(Taken)]);
  }
  TORCH_CHECK(
      false,
      "EXPECT_OUTPUT_PARITY: the module's forward() cannot be called with the ",
      inputs.size(),
      " inputs. Give a function as the reference, and the module as "
      "OutputParityOptions::model");
}

template <typename Reference>
CheckResult CheckOutputParity(const Outputs& outputs, const Batch& inputs,
                              Reference&& reference,
                              const OutputParityOptions& options = {}) {
  if constexpr (requires {
                  std::shared_ptr<torch::nn::Module>(reference.ptr());
                }) {
    return CheckOutputParity(outputs, inputs, reference.ptr(), options);
  } else if constexpr (std::is_convertible_v<
                           Reference, std::shared_ptr<torch::nn::Module>>) {
    TORCH_CHECK(reference, "EXPECT_OUTPUT_PARITY: the module is null");
    return CheckOutputParity(outputs, inputs, *reference, options);
  } else if constexpr (std::is_convertible_v<decltype(&reference),
                                             torch::nn::Module*>) {
    OutputParityOptions with_model = options;
    with_model.model = {std::shared_ptr<void>(),
                        &reference};  // It owns nothing.
    return RunOutputParity(
        outputs, inputs,
        [&](const Batch& batch) { return CallForward(reference, batch); },
        with_model);
  } else {
    return RunOutputParity(
        outputs, inputs,
        [&](const Batch& batch) -> Outputs { return reference(batch); },
        options);
  }
}

}  // namespace internal::inline expect
}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_OUTPUT_PARITY_H_
