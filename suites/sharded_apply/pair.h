// The smallest model that has two layers to tie, wrap or leave out.

#ifndef LOCKSTEP_SUITES_SHARDED_APPLY_PAIR_H_
#define LOCKSTEP_SUITES_SHARDED_APPLY_PAIR_H_

#include "lockstep/parallel/tie_weights.h"
#include "suites/models/sharding_checks.h"

namespace lockstep {

template <typename Holder>
Holder Placed(Holder layer) {
  layer->to(Device(), at::kDouble);
  return layer;
}

// Two layers side by side.
struct PairImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) { return b(a(input).tanh()); }
  torch::nn::Linear a = register_module("a", Placed(torch::nn::Linear(3, 3)));
  torch::nn::Linear b = register_module("b", Placed(torch::nn::Linear(3, 3)));
};
TORCH_MODULE(Pair);

inline Pair TiedPair() {
  Pair pair;
  TieWeights(*pair, pair->b->weight, pair->a->weight);
  return pair;
}

inline Batch Rows() { return {RankValues({12, 3}, at::kDouble, 0).sin()}; }

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_SHARDED_APPLY_PAIR_H_
