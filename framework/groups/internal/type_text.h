// A tensor's dtype and shape, as reports show them.

#ifndef LOCKSTEP_GROUPS_INTERNAL_TYPE_TEXT_H_
#define LOCKSTEP_GROUPS_INTERNAL_TYPE_TEXT_H_

#include <string>

#include "ATen/core/Tensor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::inline groups {

// Returns a text such as "float32[4, 8]".
inline std::string TypeText(at::ScalarType dtype, at::IntArrayRef sizes) {
  return absl::StrCat(c10::getDtypeNames(dtype).first, "[",
                      absl::StrJoin(sizes, ", "), "]");
}

inline std::string TypeText(const at::Tensor& tensor) {
  return TypeText(tensor.scalar_type(), tensor.sizes());
}

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_TYPE_TEXT_H_
