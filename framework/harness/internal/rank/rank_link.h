// A rank's connection to the supervisor.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline rank {

// Makes this process a rank, waits for its assignment, and installs the crash
// handler. A `forked` rank also verifies its live mocks as it exits.
void OpenRankLink(Channel channel, bool forked);

bool RankLinkIsOpen();

// Returns false in a process that a rank has forked, such as a death test's.
bool IsTheRankItself();

// Outside a rank, throws a std::logic_error that names `caller`.
const Assignment& AssignmentFor(std::string_view caller);

// Ends the process if the supervisor cannot be reached.
void SendToSupervisor(const to_supervisor::Message& message,
                      absl::Span<const int> fds = {});

// Reports an exception with the current stack, so call it within the throw.
void ReportException(const ExceptionText& exception);

// Reports what a sanitizer has found since the last call, if anything. It is
// safe in a signal handler.
void ReportSanitizerFindings();

// Reports, once per case, that the rank has drawn random numbers that differ
// from those of its peers. Call it before the rank fails or may get stuck.
void ReportUnseededDraws();

// Returns whether the test plans to kill or freeze a rank, or expects one to
// die. All ranks of a phase get the same answer.
bool RanksMayBeLost();

// Returns the port that the supervisor has reserved under `index`.
absl::StatusOr<int> RequestPort(int index);

// Blocks until the futures of the rank's calls have completed and their
// callbacks have run, or the supervisor finds that they never will.
void AwaitFutures();

// Blocks until all ranks have called it. Throws std::logic_error on all of them
// if their `call`s differ.
//
// The supervisor then sets `numbers` numbers aside, and returns the
// first. They count from 1, and none is given out twice, even if ranks have
// been restarted.
int64_t Barrier(std::string_view call, int numbers = 0);

// Tells the supervisor that this rank is connected, and blocks until all are. A
// restarted rank waits for no other.
void PassStartBarrier();

// A barrier among `ranks`, which are ascending and include this one. If
// `receive` is set, returns the `bytes` of each of them, in that order.
std::vector<std::string> Exchange(std::string_view call,
                                  const std::vector<int>& ranks,
                                  std::string_view bytes, bool receive = true);

// Notes a use of SharedDir() or Store(), which each case gets anew.
void NoteUseOfCaseState();
bool CaseStateWasUsed();

// Reports the end of a case, and blocks until the supervisor has decided
// whether to reuse the rank. Returns true if the assignment now names another
// case, and false if the rank is to tear down.
bool FinishCase(const to_supervisor::CaseFinished& report);

// Reports the end of the rank's work, and blocks until it may exit. Returns
// whether all ranks have finished and none has failed.
bool FinishRank(const to_supervisor::Finished& report);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_
