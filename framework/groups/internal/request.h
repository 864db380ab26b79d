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
#include "torch/csrc/distributed/c10d/Types.hpp"

namespace lockstep::internal::inline groups {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

inline bool IsDense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

// The backends whose ways the checker knows.
enum class Family { kGloo, kNccl, kOther };

struct GroupFacts {
  Family family = Family::kOther;
  std::string name;
  std::vector<int> ranks;  // In the world.
  int member = 0;
};

// The layouts that a backend gets right, or else refuses aloud.
enum class Takes {
  kAnyLayout,
  // For the next two, all tensors of a set have their dimensions in one order,
  // on all ranks.
  kSameOrder,
  kNoGaps,
  kContiguous,
};

struct Use {
  at::Tensor* tensor;  // The argument, for a shadow to take its place.
  bool written = false;
  Takes takes = Takes::kAnyLayout;
  const char* own_part = nullptr;  // See Buffer.
  size_t set = 0;
};

struct Request {
  Call call;
  std::vector<Use> uses;
  // A send or a receive that a backend is likely to refuse, on this rank alone.
  bool doubtful = false;
  // What is wrong with a peer or a root that cannot be one, and what would be
  // right. The first completes "rank 1 ...".
  std::string wrong_peer;
  std::string wrong_root;
  std::string how_to_name_peers;
};

// The arguments must outlive the result. Nothing here throws for bad ones: to
// refuse those is up to the backend.
class Describer {
 public:
  explicit Describer(const GroupFacts& group) : group_(group) {}

  Request Broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) const;
  // `op` is one of its three names.
  Request AllReduce(std::string op, Tensors& tensors,
                    const c10d::ReduceOp& reduce) const;
  Request Reduce(Tensors& tensors, const c10d::ReduceOptions& options) const;

  Request AllGather(TensorLists& outputs, Tensors& inputs) const;
  Request AllGatherCoalesced(TensorLists& outputs, Tensors& inputs) const;
  // Each output has the input of the same index from all ranks.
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

  // `peer` is a member's number, and counts unless `op` is "recvAnysource".
  Request Transfer(std::string op, Tensors& tensors, int peer, int tag) const;
  Request Barrier(std::string op) const;

 private:
  // For a backend of ours, or any layout for another.
  Takes OnGloo(Takes takes) const;
  Takes OnGlooAndNccl(Takes takes) const;
  // Whether no rank can have its result before all have given `tensors`.
  bool NeedsAll(absl::Span<const at::Tensor> tensors) const;
  bool IsMember(int64_t member) const;
  std::string RankText(int64_t member) const;
  std::string GroupText() const;
  std::string HowToNamePeers(int64_t given) const;
  // `words` come before the root in the call's options, as "from " does.
  Request Rooted(std::string op, absl::Span<const at::Tensor> tensors,
                 const std::string& words, int64_t root) const;
  const char* OwnPart(const Tensors& parts) const;
  const char* OwnPart(const at::Tensor& whole, const at::Tensor& part) const;

  const GroupFacts& group_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_REQUEST_H_
