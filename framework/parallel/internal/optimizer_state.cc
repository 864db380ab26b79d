#include "lockstep/parallel/internal/optimizer_state.h"

#include <type_traits>

#include "ATen/ATen.h"
#include "torch/optim/adagrad.h"
#include "torch/optim/adam.h"
#include "torch/optim/adamw.h"
#include "torch/optim/rmsprop.h"
#include "torch/optim/sgd.h"

namespace lockstep::internal::inline parallel {
namespace {

namespace optim = torch::optim;
using FieldPointers = std::map<std::string, at::Tensor*>;

FieldPointers PointersTo(optim::SGDParamState& state) {
  return {{"momentum_buffer", &state.momentum_buffer()}};
}

FieldPointers PointersTo(optim::RMSpropParamState& state) {
  return {{"square_avg", &state.square_avg()},
          {"momentum_buffer", &state.momentum_buffer()},
          {"grad_avg", &state.grad_avg()}};
}

FieldPointers PointersTo(optim::AdagradParamState& state) {
  return {{"sum", &state.sum()}};
}

// This overload serves Adam and AdamW.
template <typename State>
FieldPointers PointersTo(State& state) {
  return {{"exp_avg", &state.exp_avg()},
          {"exp_avg_sq", &state.exp_avg_sq()},
          {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
}

// Throws unless `fields` has those that exist only because of one of these
// `options`, and that a step will therefore read.
void RequireFields(const optim::OptimizerOptions& options,
                   const StateFields& fields) {
  const auto require = [&](const char* field) {
    TORCH_CHECK(fields.contains(field),
                "the optimizer's options need the state \"", field,
                "\", and the one that was saved had none");
  };
  const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options);
  const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options);
  const auto* rmsprop = dynamic_cast<const optim::RMSpropOptions*>(&options);
  if ((adam && adam->amsgrad()) || (adamw && adamw->amsgrad()))
    require("max_exp_avg_sq");
  if (rmsprop && rmsprop->momentum() > 0) require("momentum_buffer");
  if (rmsprop && rmsprop->centered()) require("grad_avg");
}

// Returns use(the class's name, a new state of that class).
template <typename Use>
auto WithClassOf(const optim::Optimizer& optimizer, Use use) {
  const optim::Optimizer* base = &optimizer;
  if (dynamic_cast<const optim::SGD*>(base))
    return use("SGD", optim::SGDParamState());
  if (dynamic_cast<const optim::Adam*>(base))
    return use("Adam", optim::AdamParamState());
  if (dynamic_cast<const optim::AdamW*>(base))
    return use("AdamW", optim::AdamWParamState());
  if (dynamic_cast<const optim::RMSprop*>(base))
    return use("RMSprop", optim::RMSpropParamState());
  TORCH_CHECK(
      dynamic_cast<const optim::Adagrad*>(base), "the state of ",
      c10::demangle(typeid(optimizer).name()),
      " is not known. That of SGD, Adam, AdamW, RMSprop and Adagrad is");
  return use("Adagrad", optim::AdagradParamState());
}

}  // namespace

std::string ClassOf(const optim::Optimizer& optimizer) {
  return WithClassOf(
      optimizer, [](const char* name, const auto& /*state*/) { return name; });
}

StateFields FieldsFor(const optim::Optimizer& optimizer,
                      const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return {};
  return WithClassOf(optimizer, [&]<typename State>(const char* /*name*/,
                                                    const State& /*blank*/) {
    auto& state = dynamic_cast<State&>(*found->second);
    StateFields fields;
    for (const auto& [name, member] : PointersTo(state)) {
      if (member->defined()) fields[name] = *member;
    }
    if constexpr (requires { state.step(); }) {
      fields.emplace(kStepField, at::scalar_tensor(state.step(), at::kLong));
    }
    return fields;
  });
}

std::unique_ptr<optim::OptimizerParamState> MakeState(
    const optim::Optimizer& optimizer, const optim::OptimizerOptions& options,
    const at::Tensor& parameter, const StateFields& fields) {
  if (!fields.empty()) RequireFields(options, fields);
  using Result = std::unique_ptr<optim::OptimizerParamState>;
  return WithClassOf(
      optimizer, [&]<typename State>(const char* name, State state) -> Result {
        if constexpr (std::is_same_v<State, optim::AdagradParamState>) {
          state.sum() = at::zeros_like(parameter);
        } else if (fields.empty()) {
          return nullptr;
        }
        const FieldPointers members = PointersTo(state);
        for (const auto& [field, values] : fields) {
          if constexpr (requires { state.step(); }) {
            if (field == kStepField) {
              state.step() = values.template item<int64_t>();
              continue;
            }
          }
          TORCH_CHECK(members.contains(field), name, " has no state \"", field,
                      "\"");
          *members.at(field) = values.to(parameter.options());
        }
        return std::make_unique<State>(std::move(state));
      });
}

}  // namespace lockstep::internal::inline parallel
