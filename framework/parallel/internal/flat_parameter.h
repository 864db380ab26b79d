// The memory of a unit: this rank's shard of its parameters, and the ways
// between shard and whole.
//
// A layer holds handles to its parameters that nobody can replace. So each
// parameter stays the tensor that it was, and is only pointed at other memory:
// at its piece of the shard, or at its part of a gathered whole.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_FLAT_PARAMETER_H_
#define LOCKSTEP_PARALLEL_INTERNAL_FLAT_PARAMETER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "c10/core/GradMode.h"
#include "c10/core/InferenceMode.h"
#include "lockstep/parallel/internal/replicas.h"
#include "lockstep/parallel/internal/shard_layout.h"

namespace lockstep::internal::inline parallel {

// While it lives, new tensors can be a parameter's data, and have no history.
struct NoAutogradScope {
  c10::InferenceMode inference{false};
  c10::NoGradGuard no_grad;
};

class FlatParameter {
 public:
  struct Member {
    std::string name;
    at::Tensor tensor;
    std::vector<int64_t> shape;
  };

  // Takes over `parameters`, which are whole, dense, and of one dtype and
  // device. Unless `sharded`, there is one shard, which all ranks hold.
  FlatParameter(const NamedTensors& parameters, GroupPtr group, bool sharded);

  const std::vector<Member>& members() const { return members_; }
  const at::Tensor& shard() const { return shard_; }
  bool sharded() const { return sharded_; }
  Piece OwnPiece(size_t index) const { return layout_.PieceOf(index, own_); }

  // Takes in the values of members that to(), torch::load() or set_data() have
  // given other memory while they were pieces.
  void AdoptReplacedData();

  // A new tensor with room for all shards.
  at::Tensor NewWhole() const;
  // Collective if cut. `shard` is laid out as ours.
  void Gather(const at::Tensor& shard, const at::Tensor& whole) const;

  // A tensor for each member, in its own shape, on the memory of `whole`.
  std::vector<at::Tensor> PartsOf(const at::Tensor& whole) const;
  // The same on the memory of `shard`, as the members are at rest.
  std::vector<at::Tensor> PiecesOf(const at::Tensor& shard) const;
  // What this rank holds of `part`, which has the shape of member `index`.
  at::Tensor PieceOf(size_t index, const at::Tensor& part) const;

  // Points the members at `tensors`. If one has a history, gradients flow
  // there.
  void PointAt(const std::vector<at::Tensor>& tensors) const;

  // Collective. This rank's pieces of the mean over the ranks of `gradients`.
  // An undefined one counts as zero, and stays undefined if it is on all ranks.
  std::vector<at::Tensor> Average(
      const std::vector<at::Tensor>& gradients) const;

 private:
  GroupPtr group_;
  bool sharded_;
  int own_;
  std::vector<Member> members_;
  ShardLayout layout_;
  at::Tensor shard_;
};

// Throws c10::Error, with both names, unless one flat tensor can hold them.
void RequireOneDtypeAndDevice(const NamedTensors& parameters);

// The node that adds to a parameter's grad() keeps the shape that it had at
// first, for as long as any graph has it. This makes autograd forget that node,
// and returns what brings it back.
std::function<void()> DetachAccumulator(const at::Tensor& parameter);

// Gives back the memory of `whole` although views of it live, and brings new
// memory to them all.
void FreeMemory(const at::Tensor& whole);
void RestoreMemory(const at::Tensor& whole);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_FLAT_PARAMETER_H_
