// One line on a terminal that is written over as a fit goes on.

#ifndef LOCKSTEP_TRAIN_INTERNAL_PROGRESS_LINE_H_
#define LOCKSTEP_TRAIN_INTERNAL_PROGRESS_LINE_H_

#include <string>

#include "absl/time/time.h"

namespace lockstep::internal::inline train {

// Prints to stderr, and only if that is a terminal.
class ProgressLine {
 public:
  explicit ProgressLine(bool wanted);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  // Leaves the last text, and ends the line.
  ~ProgressLine();

  // Prints at most ten times a second.
  void Show(std::string text);

  // Erases the line until the next Show(), to make room for other output.
  void Clear();

 private:
  void Print(std::string line);

  const bool enabled_;
  std::string text_;
  size_t printed_width_ = 0;
  absl::Duration printed_at_ = -absl::InfiniteDuration();
};

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_PROGRESS_LINE_H_
