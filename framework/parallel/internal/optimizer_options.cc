#include "lockstep/parallel/internal/optimizer_options.h"

#include <tuple>
#include <variant>

#include "torch/optim/adagrad.h"
#include "torch/optim/adam.h"
#include "torch/optim/adamw.h"
#include "torch/optim/rmsprop.h"
#include "torch/optim/sgd.h"

namespace lockstep::internal::inline parallel {
namespace {

namespace optim = torch::optim;
using Members = std::map<std::string, std::variant<double*, bool*>>;

template <typename AdamOrAdamW>
Members MembersOfAdam(AdamOrAdamW& adam) {
  return {{"beta1", &std::get<0>(adam.betas())},
          {"beta2", &std::get<1>(adam.betas())},
          {"eps", &adam.eps()},
          {"weight_decay", &adam.weight_decay()},
          {"amsgrad", &adam.amsgrad()}};
}

// Returns all options but the learning rate, which the base class gives access
// to.
Members MembersOf(optim::OptimizerOptions& options) {
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    return {{"momentum", &sgd->momentum()},
            {"dampening", &sgd->dampening()},
            {"weight_decay", &sgd->weight_decay()},
            {"nesterov", &sgd->nesterov()}};
  }
  if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options))
    return MembersOfAdam(*adam);
  if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options))
    return MembersOfAdam(*adamw);
  if (auto* rmsprop = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    return {{"alpha", &rmsprop->alpha()},
            {"eps", &rmsprop->eps()},
            {"weight_decay", &rmsprop->weight_decay()},
            {"momentum", &rmsprop->momentum()},
            {"centered", &rmsprop->centered()}};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    return {
        {"lr_decay", &adagrad->lr_decay()},
        {"weight_decay", &adagrad->weight_decay()},
        {"initial_accumulator_value", &adagrad->initial_accumulator_value()},
        {"eps", &adagrad->eps()}};
  }
  return {};
}

}  // namespace

OptionValues ValuesOf(const optim::OptimizerOptions& options) {
  OptionValues values;
  try {
    values["lr"] = options.get_lr();
  } catch (const c10::Error& /*is_not_overridden*/) {
    return {};
  }
  for (const auto& [name, member] :
       MembersOf(const_cast<optim::OptimizerOptions&>(options))) {
    values[name] =
        std::visit([](const auto* value) -> double { return *value; }, member);
  }
  return values;
}

void SetValues(const OptionValues& values, optim::OptimizerOptions& options) {
  // A class that has get_lr() and whose rate never changes needs no set_lr().
  if (values == ValuesOf(options)) return;
  options.set_lr(values.at("lr"));
  for (const auto& [name, member] : MembersOf(options)) {
    std::visit(
        [&]<typename T>(T* value) { *value = static_cast<T>(values.at(name)); },
        member);
  }
}

}  // namespace lockstep::internal::inline parallel
