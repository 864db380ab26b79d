// The state of LibTorch's optimizers as tensors by name.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_STATE_H_
#define LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_STATE_H_

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "torch/optim/optimizer.h"

namespace lockstep::internal::inline parallel {

// The optimizer's state for one parameter, by field name, such as "exp_avg".
// Every field except kStepField has the parameter's shape.
using StateFields = std::map<std::string, at::Tensor>;
inline constexpr std::string_view kStepField = "step";

// Returns the optimizer's class, such as "Adam". All functions in this file
// throw c10::Error for a class that they do not know.
std::string ClassOf(const torch::optim::Optimizer& optimizer);

// Returns the state for `parameter`, which is empty if the optimizer has none
// yet.
StateFields FieldsFor(const torch::optim::Optimizer& optimizer,
                      const at::Tensor& parameter);

// The reverse of FieldsFor(). Returns null if `fields` is empty, unless the
// optimizer needs a state from the start. Throws if a step with these `options`
// would read a field that is missing.
std::unique_ptr<torch::optim::OptimizerParamState> MakeState(
    const torch::optim::Optimizer& optimizer,
    const torch::optim::OptimizerOptions& options, const at::Tensor& parameter,
    const StateFields& fields);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_STATE_H_
