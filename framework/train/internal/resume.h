// Saves a fit after an epoch, and resumes it from that checkpoint.

#ifndef LOCKSTEP_TRAIN_INTERNAL_RESUME_H_
#define LOCKSTEP_TRAIN_INTERNAL_RESUME_H_

#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

// On rank 0, creates the checkpoint folder. Throws now, before any training, if
// the folder cannot be written or a new fit would overwrite a checkpoint.
void PrepareToSave(const Task& task, const TrainingRun& run);

// Every rank that trains must call it. Writes last.ckpt, and perhaps best.ckpt.
void SaveFit(const Task& task, TrainingRun& run, Progress& progress);

// Restores the model, the optimizer, the callbacks and the generator from the
// checkpoint. A file that is damaged or for another model changes none of them.
Progress ResumeFit(const Task& task, const TrainingRun& run);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_RESUME_H_
