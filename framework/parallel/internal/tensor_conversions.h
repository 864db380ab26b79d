// Conversions between tensors and the plain data that is sent, hashed or saved.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_TENSOR_CONVERSIONS_H_
#define LOCKSTEP_PARALLEL_INTERNAL_TENSOR_CONVERSIONS_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "ATen/core/Tensor.h"
#include "ATen/core/ivalue.h"
#include "ATen/ops/empty.h"

namespace lockstep::internal::inline parallel {

// Returns the memory of a contiguous CPU tensor, without copying it.
inline std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// Copies `bytes` into a new uint8 tensor.
inline at::Tensor TensorOfBytes(std::string_view bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, tensor.data_ptr<uint8_t>());
  return tensor;
}

// Unpacks a dictionary from strings to tensors, as pickle_load() returns it.
inline std::map<std::string, at::Tensor> TensorsOfDict(
    const c10::IValue& dict) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& entry : dict.toGenericDict())
    tensors[entry.key().toStringRef()] = entry.value().toTensor();
  return tensors;
}

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_TENSOR_CONVERSIONS_H_
