// A tiny language model whose weights are split among the ranks of a group.
// This is the code under test, and knows nothing of Lockstep.

#ifndef EXAMPLES_INFERENCE_SERVER_DECODER_H_
#define EXAMPLES_INFERENCE_SERVER_DECODER_H_

#include <cstdint>
#include <vector>

#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace example {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Tokens = std::vector<int64_t>;

struct Weights {
  at::Tensor embedding;  // [vocabulary, width]
  at::Tensor up;         // [hidden, width]
  at::Tensor down;       // [width, hidden]
  at::Tensor bias;       // [width]
  at::Tensor head;       // [vocabulary, width]
};

// Each rank has a slice of the hidden units, and one of the vocabulary.
class Decoder {
 public:
  // The group's size must divide that of the vocabulary.
  Decoder(const Weights& whole, Group group);

  // Returns this rank's slice of the logits of the token after `tokens`. Every
  // rank must call it with the same tokens, and NextToken() too.
  at::Tensor OwnLogits(const Tokens& tokens) const;
  int64_t NextToken(const Tokens& tokens) const;

  const Group& group() const { return group_; }
  c10::Device device() const { return own_.bias.device(); }

 private:
  Group group_;
  Weights own_;
};

}  // namespace example

#endif  // EXAMPLES_INFERENCE_SERVER_DECODER_H_
