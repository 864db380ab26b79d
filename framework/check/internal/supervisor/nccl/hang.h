// A way in which a program hangs on NCCL, and its words for a report.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_HANG_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_HANG_H_

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/table_entries.h"
#include "lockstep/check/nccl_mode.h"

namespace lockstep::internal::inline nccl {

// One call, one batch, or one barrier of the harness.
struct Operation {
  int rank = 0;
  int thread = 0;
  int64_t position = 0;     // Orders the operations of a rank.
  std::vector<Call> calls;  // They are of one group. A barrier has none.
  std::string barrier;      // Such as "Sync()".
  std::vector<int> rivals;  // See nccl_event::Issue.
};
using OperationPtr = std::shared_ptr<const Operation>;

// hang.cc has a sentence for each.
enum class Rule : uint8_t {
  kReceiveBlocksStream,
  kSendMayBlock,
  kFirstTransferBlocksHost,
  kGroupSharesStream,
  kFirstUseNeedsAll,
  kBatchedNeedsBatched,
  kCollectiveOrder,
  kWaitOrdersLaterCalls,
  kPeerHasFinished,
  kUnorderedThreads,
};

struct Hang {
  Rule rule = Rule::kWaitOrdersLaterCalls;
  // Whether it happens at any tensor size and timing.
  bool certain = false;
  // In which mode it happens, for the groups whose mode is kLazyAndEager.
  NcclMode mode = NcclMode::kLazyAndEager;
  // Whether its operations are known to complete in the other mode.
  bool only_in_mode = false;

  // Those that wait for a peer, or that a peer waits for.
  std::vector<OperationPtr> operations;
  // The ranks that have not made a call which one of the operations waits for.
  std::set<int> yet_to_call;
  std::set<int> finished;
};

// Describes the first of `hangs` in full, and the others in a line each.
// `snapshot` has the groups' names and the calls' stacks.
Finding DescribeHangs(const std::vector<Hang>& hangs,
                      const CallTableSnapshot& snapshot);

}  // namespace lockstep::internal::inline nccl

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_HANG_H_
