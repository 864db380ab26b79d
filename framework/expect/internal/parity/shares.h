// The shares into which OwnRows() cuts a batch.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/expect/edge_cases.h"
#include "lockstep/expect/parity.h"

namespace lockstep::internal::inline expect {

// Returns the rows that OwnRows() gives to rank `index` of `count` ranks.
Batch ShareOf(const Batch& batch, int count, int index,
              Shares shares = Shares::kEven);

// Implements both forms of OwnRows(), and tells the ShareLog.
Batch TakeShare(const Batch& batch, Shares shares,
                const c10::intrusive_ptr<c10d::ProcessGroup>& group);

// Detects ranks to which OwnRows() has always given equal rows. They compute
// the same gradients, so a parity check would pass without any collective.
class ShareLog {
 public:
  // Runs `work`, and notes the calls of OwnRows() on any thread meanwhile.
  void During(absl::FunctionRef<void()> work);
  // Notes the last call of OwnRows() before now, if it was given this batch.
  void NoteIfSplitBefore(const Batch& batch);

  std::optional<Finding> FindEqualShares() const;

  // Records how `batch` is split among `count` ranks. OwnRows() calls this.
  void Note(const Batch& batch, int count, Shares shares);

 private:
  // For each group size, a digest of all the rows that each rank got.
  std::map<int, std::vector<std::string>> digests_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_
