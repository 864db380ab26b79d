// The epochs and steps of a fit.

#ifndef LOCKSTEP_TRAIN_INTERNAL_FIT_H_
#define LOCKSTEP_TRAIN_INTERNAL_FIT_H_

#include <vector>

#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

// Runs this rank's part of a fit. `run` must already have its group, and its
// model must be on the first of `devices`.
void Fit(const Task& task, const std::vector<c10::Device>& devices,
         TrainingRun& run, History& history);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_FIT_H_
