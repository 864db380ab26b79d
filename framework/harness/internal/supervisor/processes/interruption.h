// After SIGTERM or Ctrl-C, reports the results so far and then dies of the
// signal.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_

#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline processes {

// Handles SIGINT and SIGTERM from now on, unless the program does or ignores
// them. Forks of this process die of them as usual.
void WatchForInterruption();

// Keeps track of how far the run has got. Null at the start of an iteration.
void NoteTestStart(const testing::TestInfo* test);

// While it lives, a signal only sets what is below. The process is then killed
// unless it ends its ranks within 1.5 s, and reports within 10 s.
class DeferInterruption {
 public:
  DeferInterruption();
  DeferInterruption(const DeferInterruption&) = delete;
  ~DeferInterruption();
};

bool Interrupted();
int InterruptingSignal();
// Readable once Interrupted().
int InterruptionFd();
// "the run was interrupted by SIGTERM"
std::string InterruptionText();

void NoteRanksAlive(bool alive);

// Lets GoogleTest print its summary and write its files, with the later tests
// as not run.
[[noreturn]] void EndInterruptedRun();

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_
