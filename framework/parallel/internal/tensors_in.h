// Finds the tensors in what a forward returns.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_TENSORS_IN_H_
#define LOCKSTEP_PARALLEL_INTERNAL_TENSORS_IN_H_

#include <ranges>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/internal/base/fields.h"

namespace lockstep::internal::inline parallel {

// Calls `visit` with each defined tensor in `value`.
template <typename T, typename Visit>
void ForEachTensor(const T& value, const Visit& visit) {
  const auto each = [&](const auto&... parts) {
    (ForEachTensor(parts, visit), ...);
  };
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (requires {
                         value.has_value();
                         *value;
                       }) {
    if (value.has_value()) each(*value);
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& element : value) each(element);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(each, value);
  } else if constexpr (PlainStruct<T>) {
    WithFields(value, each);
  } else {
    static_assert(
        std::is_arithmetic_v<T> || std::is_enum_v<T>,
        "Lockstep must find the tensors in what a forward returns. Return "
        "tensors, in tuples, plain structs, containers or optionals.");
  }
}

template <typename T>
std::vector<at::Tensor*> TensorsIn(T& value) {
  std::vector<at::Tensor*> tensors;
  ForEachTensor(value, [&](const at::Tensor& tensor) {
    tensors.push_back(const_cast<at::Tensor*>(&tensor));
  });
  return tensors;
}

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_TENSORS_IN_H_
