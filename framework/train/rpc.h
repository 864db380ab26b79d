// Remote calls between ranks, on LibTorch's TensorPipeAgent.
//
//   lockstep::Rpc rpc(store, rank, world_size, {
//       {"double", [](lockstep::RpcMessage request) {
//          return lockstep::RpcMessage{.tensors = {request.tensors[0] * 2}};
//        }}});
//   if (rank == 0) {
//     auto reply = rpc.Call(1, "double", {.tensors = {one}});
//     at::Tensor two = reply.get().tensors[0];
//   }
//   rpc.Shutdown();
//
// Each rank listens on loopback, unless the environment variable
// TP_SOCKET_IFNAME names another interface. Anyone who can reach its port can
// call its handlers.

#ifndef LOCKSTEP_TRAIN_RPC_H_
#define LOCKSTEP_TRAIN_RPC_H_

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/time/time.h"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep {

struct RpcMessage {
  std::string text;
  std::vector<at::Tensor> tensors;  // They arrive as copies on the CPU.
};

// Its message names the call and its rank, and includes the message of a remote
// exception.
class RpcError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Rpc {
 public:
  // Up to four handlers run at once, on threads of the agent.
  using Handler = std::function<RpcMessage(RpcMessage request)>;

  // Every rank must make one. Blocks until all have, or the store's timeout has
  // passed. `timeout` is for each call. Throws if LibTorch was built without
  // RPC.
  Rpc(const c10::intrusive_ptr<c10d::Store>& store, int rank, int world_size,
      std::map<std::string, Handler> handlers,
      absl::Duration timeout = absl::Minutes(5));

  // If Shutdown() was not called, calls to and from this rank fail.
  ~Rpc();

  // Does not block, and is done with the request's tensors when it returns. The
  // future throws RpcError if the handler throws, the peer dies or time runs
  // out.
  std::future<RpcMessage> Call(int rank, const std::string& name,
                               const RpcMessage& request = {});

  // Every rank must call it. Serves until all have and no call is pending,
  // however long that takes. Throws RpcError if a peer is gone. The store must
  // last until all have returned from it.
  void Shutdown();

 private:
  class Agent;
  std::unique_ptr<Agent> agent_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_RPC_H_
