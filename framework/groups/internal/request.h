// Describes a call on a backend to the checker: what must fit its peers' calls,
// and which tensors it reads and writes.

#ifndef LOCKSTEP_GROUPS_INTERNAL_REQUEST_H_
#define LOCKSTEP_GROUPS_INTERNAL_REQUEST_H_

#include <cstdint>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/types/span.h"
#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/nccl_mode.h"
#include "torch/csrc/distributed/c10d/Types.hpp"

namespace lockstep::internal::inline groups {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

inline bool IsDense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

// The backends whose behavior the checker knows.
enum class Family { kGloo, kNccl, kNcclOnCpu, kOther };

inline bool IsNccl(Family family) {
  return family == Family::kNccl || family == Family::kNcclOnCpu;
}

struct GroupFacts {
  Family family = Family::kOther;
  std::string name;
  std::vector<int> ranks;  // The members' world ranks.
  int member = 0;
  NcclMode mode = NcclMode::kLazy;
};

// The tensor layouts that a backend either handles correctly or rejects with an
// error.
enum class Takes {
  kAnyLayout,
  // The next three also require all tensors of a set to have their dimensions
  // in the same order in memory, on all ranks.
  kSameOrder,
  kNoGaps,
  // The call joins or splits raw memory, so the first dimension must also be
  // the outermost. A flat tensor fits any order.
  kWholeRows,
  kContiguous,
};

struct LayoutRule {
  Takes takes = Takes::kAnyLayout;
  // Whether the rule is only for the tensors that NcclTakesLayout(), because
  // the backend rejects the others.
  bool after_nccl_test = false;
};

// One tensor argument of a call.
struct Use {
  // Points to the argument, so that a shadow can replace it.
  at::Tensor* tensor;
  bool written = false;
  LayoutRule layout;
  const char* own_part = nullptr;  // See Buffer::own_part.
  // Tensors of one set must have the same order in memory.
  size_t set = 0;
};

struct Request {
  Call call;
  std::vector<Use> uses;
  // Whether the caller has set asyncOp to false.
  bool synchronous = false;
  // Whether NCCL blocks the host in this call until the peer has made its own.
  bool connects = false;
  // Whether it does until all members have made their first.
  bool makes_communicator = false;
  std::vector<int> rivals;  // See CallTurn.
  // Whether its group stands for both a lazy and an eager one.
  bool in_both_modes = false;
  // Whether this is a send or a receive that the backend will probably refuse,
  // on this rank alone.
  bool likely_refused = false;
  // Error messages for an invalid peer or root, and advice on how to fix it.
  // They are empty for a valid call. `wrong_peer` completes "rank 1 ...".
  std::string wrong_peer;
  std::string wrong_root;
  std::string how_to_name_peers;
};

// Builds the Request for each method of c10d::Backend. The arguments must
// outlive the result. Invalid arguments never throw here, because rejecting
// them is up to the backend.
class Describer {
 public:
  explicit Describer(const GroupFacts& group) : group_(group) {}

  Request Broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) const;
  // `op` is "allreduce", "allreduce_sparse" or "allreduce_coalesced".
  Request AllReduce(std::string op, Tensors& tensors,
                    const c10d::ReduceOp& reduce) const;
  Request Reduce(Tensors& tensors, const c10d::ReduceOptions& options) const;

  Request AllGather(TensorLists& outputs, Tensors& inputs) const;
  Request AllGatherCoalesced(TensorLists& outputs, Tensors& inputs) const;
  // Output i gathers input i of all ranks.
  Request AllGatherFlat(std::string op, absl::Span<at::Tensor> outputs,
                        absl::Span<at::Tensor> inputs) const;
  Request Gather(TensorLists& outputs, Tensors& inputs, int64_t root) const;
  Request GatherFlat(at::Tensor& output, at::Tensor& input, int64_t root) const;

  Request Scatter(Tensors& outputs, TensorLists& inputs, int64_t root) const;
  Request ReduceScatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceOp& reduce) const;
  Request ReduceScatterFlat(std::string op, absl::Span<at::Tensor> outputs,
                            absl::Span<at::Tensor> inputs,
                            const c10d::ReduceOp& reduce) const;

  Request AllToAll(Tensors& outputs, Tensors& inputs) const;
  Request AllToAllFlat(at::Tensor& output, at::Tensor& input,
                       const std::vector<int64_t>& output_splits,
                       const std::vector<int64_t>& input_splits) const;

  // `peer` is an index in the group. It is ignored if `op` is "recvAnysource".
  Request Transfer(std::string op, Tensors& tensors, int peer, int tag) const;
  Request Barrier(std::string op) const;

 private:
  // Returns the rule for this group's backend.
  LayoutRule On(Takes gloo, LayoutRule nccl) const;
  // Whether no rank can get its result before all ranks have contributed
  // `tensors`.
  bool NeedsAll(absl::Span<const at::Tensor> tensors) const;
  bool IsMember(int64_t member) const;
  std::string RankText(int64_t member) const;
  std::string GroupText() const;
  std::string HowToNamePeers(int64_t given) const;
  // Describes a call that has a root. `words`, such as "from ", precede the
  // root in the call's options.
  Request Rooted(std::string op, absl::Span<const at::Tensor> tensors,
                 const std::string& words, int64_t root) const;
  const char* OwnPart(const Tensors& parts) const;
  const char* OwnPart(const at::Tensor& whole, const at::Tensor& part) const;

  const GroupFacts& group_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_REQUEST_H_
