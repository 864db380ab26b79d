// Where the elements of a unit's parameters lie, as plain arithmetic.
//
// The parameters follow each other in one flat tensor. That is padded at its
// end, and cut into shards of one size.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_SHARD_LAYOUT_H_
#define LOCKSTEP_PARALLEL_INTERNAL_SHARD_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep::internal::inline parallel {

struct Span {
  int64_t start = 0;
  int64_t size = 0;
};

// Returns the intersection, whose size is 0 if the spans have nothing in
// common.
Span Overlap(Span first, Span second);

// What one shard holds of one parameter: where that starts in each of them, and
// its size. All fields are 0 if the shard holds nothing of it.
struct Piece {
  int64_t in_parameter = 0;
  int64_t in_shard = 0;
  int64_t size = 0;
};

class ShardLayout {
 public:
  ShardLayout(const std::vector<int64_t>& sizes, int shards);

  int shards() const { return shards_; }
  int64_t shard_size() const { return shard_size_; }

  // The parameter's place in the flat tensor.
  Span SpanOf(size_t parameter) const { return spans_[parameter]; }
  Piece PieceOf(size_t parameter, int shard) const;

 private:
  std::vector<Span> spans_;
  int shards_;
  int64_t shard_size_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_SHARD_LAYOUT_H_
