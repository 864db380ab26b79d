// What the fragments of code in these pages take for granted. They are only
// compiled, so nothing here is defined.

#ifndef LOCKSTEP_DOCS_STAND_INS_H_
#define LOCKSTEP_DOCS_STAND_INS_H_

#include <map>
#include <string>
#include <vector>

#include "lockstep/launch/snapshot.h"
#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/sharded.h"
#include "lockstep/parallel/tie_weights.h"
#include "lockstep/torch.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"
#include "torch/torch.h"

struct NetImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Net);
using Block = Net;
using Head = Net;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

class Kernels : public testing::Test {};

extern Net model, net;
extern torch::nn::Linear embed, head, norm;
extern GroupPtr group, subgroup;
extern c10::intrusive_ptr<c10d::Backend> backend;
extern lockstep::Batch batch;
extern std::map<std::string, std::vector<at::Tensor>> metrics;
extern at::Tensor dropout_mask, expected, first_half, held_out_inputs,
    held_out_targets, inputs, labels, new_inputs, new_targets, output,
    second_half, targets, x, y;
extern std::vector<int64_t> own_indices;
extern int epoch, step, verbosity;

at::Tensor RowParallelLinear(const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& bias);
void MySync(Net& net, const GroupPtr& group);
void Train(const GroupPtr& group);
bool Resume(const GroupPtr& group);

#endif  // LOCKSTEP_DOCS_STAND_INS_H_
