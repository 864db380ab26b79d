#include "lockstep/train/internal/progress_line.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline train {

ProgressLine::ProgressLine(bool wanted)
    : enabled_(wanted && isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (text_.empty()) return;
  Print(text_);
  WriteAll(STDERR_FILENO, "\n").IgnoreError();
}

void ProgressLine::Show(std::string text) {
  if (!enabled_) return;
  text_ = std::move(text);
  if (Uptime() >= printed_at_ + absl::Milliseconds(100)) Print(text_);
}

void ProgressLine::Clear() {
  if (printed_width_ == 0) return;
  Print("");
  WriteAll(STDERR_FILENO, "\r").IgnoreError();
  printed_at_ = -absl::InfiniteDuration();
}

void ProgressLine::Print(std::string line) {
  size_t width = std::max(line.size(), printed_width_);
  // A line that wraps cannot be written over.
  winsize size = {};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1) {
    width = std::min<size_t>(width, size.ws_col - 1);
  }
  printed_width_ = line.size();
  line.resize(width, ' ');
  WriteAll(STDERR_FILENO, "\r" + line).IgnoreError();
  printed_at_ = Uptime();
}

}  // namespace lockstep::internal::inline train
