// Divides the rows of a data set among batches and ranks. This is plain
// arithmetic, which works in any process and does not communicate.

#ifndef LOCKSTEP_TRAIN_SAMPLER_H_
#define LOCKSTEP_TRAIN_SAMPLER_H_

#include <cstdint>
#include <vector>

namespace lockstep {

struct SamplerOptions {
  // The number of rows that each rank gets of a batch.
  int64_t batch_size = 32;
  // Whether each epoch has another order. The order depends only on the seed,
  // the epoch and the number of rows, and is the same in every release.
  bool shuffle = true;
  uint64_t seed = 0;
  // Leaves out an epoch's last batch if it is short.
  bool drop_last = false;
};

// In an epoch each row goes to exactly one rank, once: nothing is repeated to
// even the ranks out. Together, the ranks' parts of a batch are the batch that
// one process gets with `world_size` times the batch size.
class Sampler {
 public:
  // Throws std::invalid_argument for sizes that make no sense.
  Sampler(int64_t rows, int world_size, const SamplerOptions& options,
          int64_t epoch = 0);

  // The number of batches in the epoch, which is the same on all ranks.
  int64_t batches() const;

  // The rows of a batch, for all ranks together.
  std::vector<int64_t> Rows(int64_t batch) const;

  // The rows of a batch that `rank` gets. In the last batch there may be fewer
  // than `batch_size`, or none.
  std::vector<int64_t> Rows(int64_t batch, int rank) const;

 private:
  int world_size_;
  int64_t whole_batch_;
  std::vector<int64_t> order_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_SAMPLER_H_
