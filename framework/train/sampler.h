// Deals the rows of a data set out to batches and ranks.

#ifndef LOCKSTEP_TRAIN_SAMPLER_H_
#define LOCKSTEP_TRAIN_SAMPLER_H_

#include <cstdint>
#include <vector>

namespace lockstep {

struct SamplerOptions {
  // For each rank.
  int64_t batch_size = 32;
  // Another order for each epoch, which depends on nothing but the seed, the
  // epoch and the number of rows, in every release.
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

  // The same on all ranks.
  int64_t batches() const;

  // The rows of all ranks.
  std::vector<int64_t> Rows(int64_t batch) const;

  // Those of one. In the last batch there may be fewer, or none.
  std::vector<int64_t> Rows(int64_t batch, int rank) const;

 private:
  int world_size_;
  int64_t whole_batch_;
  std::vector<int64_t> order_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_SAMPLER_H_
