// The options of an optimizer's parameter group, such as its learning rate, as
// numbers by name.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_OPTIONS_H_
#define LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_OPTIONS_H_

#include <map>
#include <string>

#include "torch/optim/optimizer.h"

namespace lockstep::internal::inline parallel {

// The names are LibTorch's, except that `betas` is "beta1" and "beta2". A flag
// is 0 or 1.
using OptionValues = std::map<std::string, double>;

// Returns all options of SGD, Adam, AdamW, RMSprop and Adagrad. For any other
// class it returns only "lr", and only if the class overrides get_lr().
OptionValues ValuesOf(const torch::optim::OptimizerOptions& options);

// The reverse of ValuesOf(). Throws std::out_of_range if `values` lacks an
// option that ValuesOf() returns.
void SetValues(const OptionValues& values,
               torch::optim::OptimizerOptions& options);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_OPTIMIZER_OPTIONS_H_
