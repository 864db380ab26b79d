#include "lockstep/train/sampler.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// The result of std::shuffle differs between standard libraries. Those of the
// engine and of seed_seq do not.
void Shuffle(std::vector<int64_t>& order, uint64_t seed, uint64_t epoch) {
  std::seed_seq words{seed, seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(words);
  for (size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
}

}  // namespace

Sampler::Sampler(int64_t rows, int world_size, const SamplerOptions& options,
                 int64_t epoch)
    : world_size_(world_size) {
  if (rows < 0 || world_size < 1 || options.batch_size < 1) {
    throw std::invalid_argument(
        absl::StrCat("cannot deal ", rows, " rows to ", world_size,
                     " ranks with a batch_size of ", options.batch_size));
  }
  whole_batch_ = std::min(options.batch_size, rows + 1) * world_size;
  order_.resize(rows);
  std::iota(order_.begin(), order_.end(), 0);
  if (options.shuffle) Shuffle(order_, options.seed, epoch);
  if (options.drop_last) order_.resize(rows - rows % whole_batch_);
}

int64_t Sampler::batches() const {
  return (std::ssize(order_) + whole_batch_ - 1) / whole_batch_;
}

std::vector<int64_t> Sampler::Rows(int64_t batch) const {
  if (batch < 0 || batch >= batches()) {
    throw std::out_of_range(
        absl::StrCat("there is no batch ", batch, " among ", batches()));
  }
  const auto first = order_.begin() + batch * whole_batch_;
  return {first, first + std::min(whole_batch_, order_.end() - first)};
}

std::vector<int64_t> Sampler::Rows(int64_t batch, int rank) const {
  if (rank < 0 || rank >= world_size_) {
    throw std::out_of_range(
        absl::StrCat("there is no rank ", rank, " among ", world_size_));
  }
  const std::vector<int64_t> all = Rows(batch);
  std::vector<int64_t> own;
  for (size_t i = rank; i < all.size(); i += world_size_) own.push_back(all[i]);
  return own;
}

}  // namespace lockstep
