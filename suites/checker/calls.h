// Short ways to make calls, for the tests of the checker.

#ifndef LOCKSTEP_SUITES_CHECKER_CALLS_H_
#define LOCKSTEP_SUITES_CHECKER_CALLS_H_

#include <string>
#include <utility>
#include <vector>

#include "lockstep/torch.h"

namespace lockstep::checker_test {

using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using enum FailureKind;

// The timeout is short, so that a bug that the checker misses fails the test
// soon.
inline World Ranks(int size) { return World(size).Timeout(absl::Seconds(20)); }

inline WorkPtr AllReduce(const at::Tensor& tensor = at::ones({4}),
                         const GroupPtr& group = Group()) {
  Tensors tensors = {tensor};
  return group->allreduce(tensors);
}

inline WorkPtr Broadcast(const at::Tensor& tensor, int root = 0) {
  Tensors tensors = {tensor};
  return Group()->broadcast(tensors, {.rootRank = root});
}

inline WorkPtr Send(int to, const at::Tensor& tensor = at::ones({4}),
                    int tag = 0) {
  Tensors tensors = {tensor};
  return Group()->send(tensors, to, tag);
}

inline WorkPtr Receive(int from, const at::Tensor& tensor = at::ones({4}),
                       int tag = 0) {
  Tensors tensors = {tensor};
  return Group()->recv(tensors, from, tag);
}

inline WorkPtr ReceiveAny(const at::Tensor& tensor = at::ones({4})) {
  Tensors tensors = {tensor};
  return Group()->recvAnysource(tensors, 0);
}

inline WorkPtr AllGather(const Tensors& outputs, const at::Tensor& input) {
  Lists lists = {outputs};
  Tensors inputs = {input};
  return Group()->allgather(lists, inputs);
}

}  // namespace lockstep::checker_test

#endif  // LOCKSTEP_SUITES_CHECKER_CALLS_H_
