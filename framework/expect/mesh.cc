#include "lockstep/expect/mesh.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/subgroups.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/world.h"

namespace lockstep {
namespace {

constexpr int64_t kRemainingRanks = -1;

std::string MeshText(const std::vector<Mesh::Axis>& axes) {
  const auto append = [](std::string* out, const Mesh::Axis& axis) {
    absl::StrAppend(out, "{", internal::Quoted(axis.name), ", ", axis.size,
                    "}");
  };
  return absl::StrCat("Mesh({", absl::StrJoin(axes, ", ", append), "})");
}

// Returns `axes` with the size that was left open, or throws if they do not
// fit.
std::vector<Mesh::Axis> FittedTo(int world_size, std::vector<Mesh::Axis> axes) {
  const auto require = [&](bool holds, const auto&... problem) {
    if (!holds)
      throw std::invalid_argument(
          absl::StrCat("lockstep::", MeshText(axes), " ", problem...));
  };
  require(!axes.empty(), "needs an axis");
  Mesh::Axis* open = nullptr;
  int64_t product = 1;
  for (Mesh::Axis& axis : axes) {
    require(!axis.name.empty() &&
                std::ranges::count(axes, axis.name, &Mesh::Axis::name) == 1,
            "needs a different name for each axis");
    if (axis.size == kRemainingRanks && open == nullptr) {
      open = &axis;
      continue;
    }
    require(axis.size >= 1, "needs sizes from 1 up, and only one may be -1");
    require(axis.size <= kMaxWorldSize / product,
            "has more ranks than the world's ", world_size);
    product *= axis.size;
  }
  if (open == nullptr) {
    require(product == world_size, "has ", product,
            " ranks, and the world has ", world_size);
  } else {
    require(world_size % product == 0, "needs a multiple of ", product,
            " ranks, and the world has ", world_size);
    open->size = world_size / product;
  }
  return axes;
}

}  // namespace

Mesh::Mesh(std::vector<Axis> axes) {
  const internal::Assignment& own = internal::AssignmentFor("Mesh()");
  axes_ = FittedTo(own.world_size, std::move(axes));
  std::vector<internal::SubgroupRequest> requests;
  int stride = own.world_size;
  for (const Axis& axis : axes_) {
    const int size = static_cast<int>(axis.size);
    stride /= size;
    const int coordinate = coordinates_.emplace_back(own.rank / stride % size);
    std::vector<int>& ranks = ranks_.emplace_back(size);
    for (int i = 0; i < size; ++i)
      ranks[i] = own.rank + (i - coordinate) * stride;
    requests.push_back({ranks, axis.name});
  }
  groups_ = internal::ConnectSubgroups(MeshText(axes_), requests);
}

size_t Mesh::IndexOf(std::string_view axis) const {
  const auto found = std::ranges::find(axes_, axis, &Axis::name);
  if (found != axes_.end()) return found - axes_.begin();
  throw std::invalid_argument(absl::StrCat(
      "lockstep::", MeshText(axes_), " has no axis ", internal::Quoted(axis)));
}

}  // namespace lockstep
