#include "lockstep/expect/gather_values.h"

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline expect {

std::vector<std::string> GatherBytes(std::string_view type,
                                     std::string_view bytes,
                                     const Among& among) {
  constexpr size_t kMaxTypeBytes = 1000;
  AssignmentFor("GatherValues()");
  const std::vector<int> ranks = among.internal_ranks();
  if (ranks.empty()) return {};
  return Exchange(
      absl::StrCat("GatherValues<", CutMiddle(type, kMaxTypeBytes), ">()"),
      ranks, bytes);
}

}  // namespace lockstep::internal::inline expect
