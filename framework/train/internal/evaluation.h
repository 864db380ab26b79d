// Batches, and the means of a model's metrics over them.

#ifndef LOCKSTEP_TRAIN_INTERNAL_EVALUATION_H_
#define LOCKSTEP_TRAIN_INTERNAL_EVALUATION_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

// This rank's index among the ranks that share the rows, and their number. A
// rank without a group has all rows to itself.
inline int DataRank(const TrainingRun& run) { return run.group ? run.rank : 0; }
inline int DataRanks(const TrainingRun& run) {
  return run.group ? run.world_size : 1;
}

Batch BatchOf(const Dataset& data, absl::Span<const int64_t> rows,
              c10::Device device);

// A collective that sums `own` over the run's ranks, as float64 on the CPU.
at::Tensor Sum(const at::Tensor& own, const TrainingRun& run);

// Throws on all ranks if they would divide the rows differently, or take
// different numbers of steps.
void RequireSameWork(const Task& task, const TrainingRun& run);

// Validates, or tests if that is the run's stage. Also adds the result to the
// run's metrics, and calls the callbacks' OnEvaluationEnd().
Metrics Evaluate(const TrainerOptions& options, const Dataset& data,
                 TrainingRun& run);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_EVALUATION_H_
