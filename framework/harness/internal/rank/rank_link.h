// A rank's end of its connection to the supervisor.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline rank {

// Makes this process a rank, and waits for its assignment.
void OpenRankLink(Channel channel);

bool RankLinkIsOpen();

// False in a process that a rank forked, such as a death test's.
bool IsTheRankItself();

// Throws std::logic_error, which names `caller`, outside a rank.
const Assignment& AssignmentFor(std::string_view caller);

// Ends the process if the supervisor cannot be reached: a rank that went on
// after a failure was lost could pass. Safe in a signal handler.
void Tell(MessageType type, int64_t number = 0,
          absl::Span<const std::string_view> texts = {},
          absl::Span<const int> fds = {});

// Sends a request with a channel of its own, and waits for the reply there. So
// another thread may meanwhile wait at a barrier.
absl::StatusOr<Message> Ask(MessageType type, int64_t number = 0,
                            absl::Span<const std::string_view> texts = {});

// Passes on what a sanitizer has reported since the last call, if anything.
// Safe in a signal handler.
void TellSanitizerReport();

// Tells the supervisor, once in a case, if the rank has drawn random numbers
// that differ from those of its peers. Call it before the rank fails or may get
// stuck.
void TellOfUnseededDraws();

// Blocks until the futures of the rank's calls have completed and their
// callbacks have run, or the supervisor finds that they never will.
void AwaitFutures();

// Blocks until all ranks have called it. Throws std::logic_error on all of them
// if their `call`s differ.
void Barrier(std::string_view call);

// The same among `ranks`, which are ascending and include this one. Returns the
// `bytes` of each in that order, or none unless `receive`.
std::vector<std::string> Exchange(std::string_view call,
                                  const std::vector<int>& ranks,
                                  std::string_view bytes, bool receive = true);

// The rank has asked for SharedDir() or Store(), which each case gets anew.
void NoteUseOfCaseState();

// From now on, such uses are the first case's and not its set-up's.
void NoteEndOfSetUp();

enum class NextAction {
  kOrderlyExit,  // All ranks have finished, and none has failed.
  kExit,
  // Only for a rank that would stay:
  kTearDown,  // It is to finish again after that.
  kNextCase,  // The assignment is now for that one.
};

// Delivers the verdict, and blocks until the supervisor says what follows.
NextAction FinishAndWait(bool failed, bool would_stay);

bool HasFinished();

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_LINK_H_
