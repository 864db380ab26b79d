#include "lockstep/groups/internal/layouts.h"

#include <map>
#include <vector>

#include "ATen/ExpandUtils.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/groups/internal/type_text.h"

namespace lockstep::internal::inline groups {
namespace {

std::string StridesText(at::IntArrayRef strides) {
  return absl::StrCat("with strides (", absl::StrJoin(strides, ", "), ")");
}

// Describes the strides that a copy without gaps would have. Returns "" if that
// copy would be contiguous.
std::string OrderOf(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return "";
  std::vector<int64_t> strides =
      at::infer_dense_strides(tensor.sizes(), tensor.strides());
  bool usual = true;
  int64_t next = 1;
  for (int64_t i = tensor.dim() - 1; i >= 0; --i) {
    // The stride of a dimension of size 1 has no effect.
    if (tensor.size(i) == 1) strides[i] = next;
    usual = usual && strides[i] == next;
    next *= tensor.size(i);
  }
  return usual ? "" : StridesText(strides);
}

std::string Described(const at::Tensor& tensor) {
  return absl::StrCat(TypeText(tensor), " ", StridesText(tensor.strides()));
}

bool Fits(const at::Tensor& tensor, Takes takes) {
  return tensor.is_contiguous() || takes == Takes::kSameOrder ||
         (takes == Takes::kNoGaps && tensor.is_non_overlapping_and_dense());
}

}  // namespace

std::string CheckLayouts(Request& request) {
  std::map<size_t, const at::Tensor*> first_of_set;
  for (const Use& use : request.uses) {
    const at::Tensor& tensor = *use.tensor;
    if (use.takes == Takes::kAnyLayout || !IsDense(tensor)) continue;
    if (!Fits(tensor, use.takes)) return Described(tensor);
    const std::string order = OrderOf(tensor);
    const auto [first, is_new] = first_of_set.emplace(use.set, &tensor);
    if (is_new && !order.empty()) {
      absl::StrAppend(
          &request.call.signature.order,
          use.set == 0 ? "" : absl::StrCat(" tensor ", use.set, " "), order);
    }
    if (tensor.sizes() == first->second->sizes() &&
        order != OrderOf(*first->second)) {
      return absl::StrCat(Described(tensor), ", beside a ",
                          Described(*first->second));
    }
  }
  return "";
}

}  // namespace lockstep::internal::inline groups
