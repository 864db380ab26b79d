#include "lockstep/groups/internal/layouts.h"

#include <map>
#include <vector>

#include "ATen/ExpandUtils.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/groups/internal/nccl_facts.h"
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
  if (tensor.is_contiguous() || takes == Takes::kSameOrder) return true;
  if (!tensor.is_non_overlapping_and_dense()) return false;
  return takes == Takes::kNoGaps ||
         (takes == Takes::kWholeRows &&
          (tensor.size(0) == 1 ||
           tensor.stride(0) * tensor.size(0) == tensor.numel()));
}

}  // namespace

std::string CheckLayouts(Request& request) {
  std::map<size_t, const at::Tensor*> first_of_set;
  for (const Use& use : request.uses) {
    const at::Tensor& tensor = *use.tensor;
    const Takes takes = use.layout.takes;
    if (takes == Takes::kAnyLayout || !IsDense(tensor) ||
        (use.layout.after_nccl_test && !NcclTakesLayout(tensor))) {
      continue;
    }
    if (!Fits(tensor, takes)) return Described(tensor);
    const bool in_rows = takes == Takes::kWholeRows;
    if (in_rows && tensor.dim() <= 1) continue;
    const std::string order = OrderOf(tensor);
    const auto [first, is_new] = first_of_set.emplace(use.set, &tensor);
    if (is_new && !order.empty()) {
      absl::StrAppend(
          &request.call.signature.order,
          use.set == 0 ? "" : absl::StrCat(" tensor ", use.set, " "), order);
    }
    if ((in_rows || tensor.sizes() == first->second->sizes()) &&
        order != OrderOf(*first->second)) {
      return absl::StrCat(Described(tensor), ", beside a ",
                          Described(*first->second));
    }
  }
  return "";
}

}  // namespace lockstep::internal::inline groups
