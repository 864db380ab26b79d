#include "lockstep/groups/internal/call_observer.h"

#include <algorithm>

namespace lockstep::internal::inline groups {
namespace {

int64_t BytesIn(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  if (tensor.is_sparse())
    return BytesIn(tensor._indices()) + BytesIn(tensor._values());
  return tensor.numel() * tensor.element_size();
}

}  // namespace

ObservedCall ObserveCall(const Request& request, const GroupFacts& group) {
  int64_t read = 0;
  int64_t written = 0;
  for (const Use& use : request.uses)
    (use.written ? written : read) += BytesIn(*use.tensor);
  return {request.call, group.name, std::max(read, written)};
}

}  // namespace lockstep::internal::inline groups
