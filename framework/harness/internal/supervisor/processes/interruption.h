// After SIGTERM or Ctrl-C, reports the results so far and then dies of the
// signal.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_

#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline processes {

// Handles SIGINT and SIGTERM from now on, unless the program handles or ignores
// them itself. Forks of this process die of them as usual.
void WatchForInterruption();

// Notes how far the run has got. Pass null at the start of an iteration.
void NoteTestStart(const testing::TestInfo* test);

// While this object lives, a signal only makes Interrupted() true. The process
// is then killed unless it ends its ranks within 1.5 s, and reports within 10
// s.
class DeferInterruption {
 public:
  DeferInterruption();
  DeferInterruption(const DeferInterruption&) = delete;
  ~DeferInterruption();
};

bool Interrupted();
int InterruptingSignal();
// Returns a file descriptor that becomes readable once Interrupted() is true.
int InterruptionFd();
// Returns a text such as "the run was interrupted by SIGTERM".
std::string InterruptionText();

void NoteRanksAlive(bool alive);

// Lets GoogleTest print its summary and write its files, with the later tests
// marked as not run. Then dies of the signal.
[[noreturn]] void EndInterruptedRun();

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_INTERRUPTION_H_
