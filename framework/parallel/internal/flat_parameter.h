// The memory of a unit: this rank's shard of its parameters, and the
// conversions between that shard and the whole.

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

// Turns off grad mode and inference mode, so that new tensors have no autograd
// history and can become a parameter's data.
struct NoAutogradScope {
  c10::InferenceMode inference{false};
  c10::NoGradGuard no_grad;
};

// Treats a unit's parameters, its members, as one flat tensor that is padded
// and split into equal shards, one for each rank. A member's "piece" is what
// this rank's shard holds of it. Its "part" is all of it, within a gathered
// copy of the flat tensor, the "whole".
//
// A layer holds handles to its parameters, which cannot be replaced from
// outside. So each parameter stays the same tensor, and PointAt() only changes
// the memory that it refers to: its piece while the unit is idle, and its part
// otherwise.
class FlatParameter {
 public:
  struct Member {
    std::string name;
    at::Tensor tensor;
    std::vector<int64_t> shape;
  };

  // Takes over `parameters`, which must be whole, dense, and of one dtype and
  // device. Unless `sharded`, there is one shard, which all ranks hold.
  FlatParameter(const NamedTensors& parameters, GroupPtr group, bool sharded);

  const std::vector<Member>& members() const { return members_; }
  const at::Tensor& shard() const { return shard_; }
  bool sharded() const { return sharded_; }
  Piece OwnPiece(size_t index) const { return layout_.PieceOf(index, own_); }

  // If to(), torch::load() or set_data() has given idle members other memory,
  // copies their values into a new shard and points them at it.
  void AdoptReplacedData();

  // A new tensor with room for all shards.
  at::Tensor NewWhole() const;
  // Fills `whole` with every rank's `shard`, which is laid out like shard().
  // This is a collective if sharded().
  void Gather(const at::Tensor& shard, const at::Tensor& whole) const;

  // Returns a tensor for each member, in its own shape, on the memory of
  // `whole`.
  std::vector<at::Tensor> PartsOf(const at::Tensor& whole) const;
  // Returns each member's piece, on the memory of `shard`.
  std::vector<at::Tensor> PiecesOf(const at::Tensor& shard) const;
  // What this rank holds of `part`, which has the shape of member `index`.
  at::Tensor PieceOf(size_t index, const at::Tensor& part) const;

  // Makes the members refer to the memory of `tensors`. If one of those has an
  // autograd history, the member's gradient flows into it.
  void PointAt(const std::vector<at::Tensor>& tensors) const;

  // A collective that returns this rank's pieces of the mean of `gradients`
  // over the ranks. An undefined gradient counts as zero, and stays undefined
  // if it is undefined on all ranks.
  std::vector<at::Tensor> Average(
      const std::vector<at::Tensor>& gradients) const;

 private:
  GroupPtr group_;
  bool sharded_;
  // The index of this rank's shard.
  int own_;
  std::vector<Member> members_;
  ShardLayout layout_;
  at::Tensor shard_;
};

// Throws c10::Error, and names the parameters at fault, unless all are dense
// and of one dtype and device, so that one flat tensor can hold them.
void RequireOneDtypeAndDevice(const NamedTensors& parameters);

// The autograd node that adds to a parameter's grad() keeps the shape that the
// parameter had at first, for as long as any graph holds the node. This
// detaches that node from the parameter, and returns a function that attaches
// it again.
std::function<void()> DetachAccumulator(const at::Tensor& parameter);

// FreeMemory() frees the storage of `whole` even though views of it are alive.
// RestoreMemory() gives it, and so all those views, new uninitialised memory.
void FreeMemory(const at::Tensor& whole);
void RestoreMemory(const at::Tensor& whole);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_FLAT_PARAMETER_H_
