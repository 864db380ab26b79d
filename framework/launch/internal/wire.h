// A value on its way to another process of the same program.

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

// Refers to the tensors, and copies none.
struct Encoded {
  std::string bytes;
  std::vector<CarriedTensor> tensors;
};

class Writer {
 public:
  void Bytes(const void* data, size_t size);

  // Throws std::invalid_argument for a kind of tensor that cannot travel.
  void Tensor(const CarriedTensor& carried);

  // Shares none of the tensors that `write` writes.
  void Privately(absl::FunctionRef<void()> write);

  void Function(AnyFunction function);

  // Returns whether the object is new to this writer. If not, the reader's
  // Object() returns the one that it made before.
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
  // Keeps the reference.
  explicit Reader(const Encoded& encoded)
      : encoded_(encoded), rest_(encoded.bytes) {}

  std::string_view Bytes(size_t size);
  CarriedTensor Tensor();
  AnyFunction Function();

  // Null if it has yet to be made and assigned.
  std::shared_ptr<void>& Object();

  // For each tensor that went into a module: where to, and under what name.
  using Placements = std::map<const void*, std::pair<const void*, std::string>>;
  Placements& placements() { return placements_; }

 private:
  const Encoded& encoded_;
  std::string_view rest_;
  std::map<size_t, std::shared_ptr<void>> objects_;
  Placements placements_;
};

// The same with tensors of its own, on the CPU.
Encoded DeepCopy(Encoded encoded);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_WIRE_H_
