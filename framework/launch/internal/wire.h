// The stream that codec.h writes and reads: a serialized value on its way to
// another process of the same program.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_WIRE_H_
#define LOCKSTEP_LAUNCH_INTERNAL_WIRE_H_

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"
#include "lockstep/launch/internal/code_ref.h"

namespace lockstep::internal::inline launch {

struct CarriedTensor {
  at::Tensor tensor;
  bool shared = false;  // Otherwise the receiver gets a copy.
};

// A serialized value. `bytes` refers to `tensors` by index, and those are
// handles to the original tensors, not copies.
struct Encoded {
  std::string bytes;
  std::vector<CarriedTensor> tensors;
};

// Builds an Encoded. A tensor or an object that is written twice is stored
// once, so that it also arrives as one.
class Writer {
 public:
  void Bytes(const void* data, size_t size);

  // Throws std::invalid_argument for a kind of tensor that cannot travel.
  void Tensor(const CarriedTensor& carried);

  // Calls `write`. The receiver gets copies of all tensors that it writes.
  void Privately(absl::FunctionRef<void()> write);

  void Function(AnyFunction function);

  // Writes the identity of `object`, and returns whether it is new to this
  // writer. If it is not, the reader's Object() returns the one made before.
  bool Object(const std::shared_ptr<void>& object);

  Encoded Finish() && { return std::move(encoded_); }

 private:
  bool may_share_ = true;
  Encoded encoded_;
  std::map<std::pair<const void*, bool>, size_t> tensor_indices_;
  std::map<std::shared_ptr<void>, size_t> object_indices_;
};

class Reader {
 public:
  // `encoded` must outlive the reader.
  explicit Reader(const Encoded& encoded)
      : encoded_(encoded), rest_(encoded.bytes) {}

  std::string_view Bytes(size_t size);
  CarriedTensor Tensor();
  AnyFunction Function();

  // Returns the place of the next object. If that is null, the caller must make
  // the object and assign it.
  std::shared_ptr<void>& Object();

  // For each received tensor that was put into a module, the module's tensor
  // that took its data, and that tensor's name.
  using Placements = std::map<const void*, std::pair<const void*, std::string>>;
  Placements& placements() { return placements_; }

 private:
  const Encoded& encoded_;
  std::string_view rest_;
  std::map<size_t, std::shared_ptr<void>> objects_;
  Placements placements_;
};

// Returns `encoded` with private CPU copies in place of its tensors.
Encoded DeepCopy(Encoded encoded);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_WIRE_H_
