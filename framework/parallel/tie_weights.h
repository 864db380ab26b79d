// Makes two layers use one weight. This is local to the calling process, and
// does not communicate.
//
//   NetImpl() {
//     embed = register_module("embed", torch::nn::Embedding(23, 16));
//     head = register_module("head", torch::nn::Linear(16, 23));
//     lockstep::TieWeights(*this, head->weight, embed->weight);
//   }
//
// The obvious ways go wrong. `head->weight = embed->weight` leaves the old
// parameter registered, and set_data() gives two gradients and is undone by
// to(). To register one tensor twice makes an optimizer step it twice.

#ifndef LOCKSTEP_PARALLEL_TIE_WEIGHTS_H_
#define LOCKSTEP_PARALLEL_TIE_WEIGHTS_H_

#include "ATen/core/Tensor.h"
#include "torch/nn/module.h"

namespace lockstep {

// Makes `member`, a layer's own handle of a parameter within `root`, refer to
// `source`, another parameter within `root`. The old parameter is unregistered,
// so the weight is listed, stepped and saved once, under the name of `source`,
// and its gradient is the sum of both uses. clone() of the module then throws.
//
// Throws c10::Error, and changes nothing, unless both are parameters within
// `root` of one shape, dtype and device. It also throws if anything else holds
// the old parameter, such as an optimizer or an earlier tie.
void TieWeights(torch::nn::Module& root, at::Tensor& member,
                const at::Tensor& source);

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_TIE_WEIGHTS_H_
