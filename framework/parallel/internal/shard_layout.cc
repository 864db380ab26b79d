#include "lockstep/parallel/internal/shard_layout.h"

#include <algorithm>

namespace lockstep::internal::inline parallel {

Span Overlap(Span first, Span second) {
  const int64_t start = std::max(first.start, second.start);
  const int64_t end =
      std::min(first.start + first.size, second.start + second.size);
  return {start, std::max<int64_t>(end - start, 0)};
}

ShardLayout::ShardLayout(const std::vector<int64_t>& sizes, int shards)
    : shards_(shards) {
  int64_t total = 0;
  for (const int64_t size : sizes) {
    spans_.push_back({total, size});
    total += size;
  }
  shard_size_ = (total + shards - 1) / shards;
}

Piece ShardLayout::PieceOf(size_t parameter, int shard) const {
  const Span held = {shard * shard_size_, shard_size_};
  const Span both = Overlap(spans_[parameter], held);
  if (both.size == 0) return {};
  return {.in_parameter = both.start - spans_[parameter].start,
          .in_shard = both.start - held.start,
          .size = both.size};
}

}  // namespace lockstep::internal::inline parallel
