// Saves a fit after an epoch, and takes it up again.

#ifndef LOCKSTEP_TRAIN_INTERNAL_RESUME_H_
#define LOCKSTEP_TRAIN_INTERNAL_RESUME_H_

#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

// Throws if the first checkpoint would fail for its folder.
void PrepareToSave(const Task& task, const TrainingRun& run);

// Every rank that trains must call it. Writes last.ckpt, and perhaps best.ckpt.
void SaveFit(const Task& task, TrainingRun& run, Progress& progress);

// Gives the model, the optimizer, the callbacks and the generator what they
// had. A file that is damaged or for another model changes none of them.
Progress ResumeFit(const Task& task, const TrainingRun& run);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_RESUME_H_
