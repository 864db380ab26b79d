// The shares into which OwnRows() cuts a batch.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/expect/parity.h"
#include "lockstep/harness/internal/common/finding.h"

namespace lockstep::internal::inline expect {

// What OwnRows() gives the rank at `index` of a group of `count`.
Batch ShareOf(const Batch& batch, int count, int index);

// Notices ranks that OwnRows() has never given different rows. They compute the
// same gradients, so a parity check would pass without any collective.
class ShareLog {
 public:
  // Runs `work`, and notes the calls of OwnRows() on any thread meanwhile.
  void During(absl::FunctionRef<void()> work);
  // Notes the last call of OwnRows() before now, if it was given this batch.
  void NoteIfSplitBefore(const Batch& batch);

  std::optional<Finding> FindEqualShares() const;

  // Only for OwnRows().
  void Note(const Batch& batch, int count);

 private:
  // By the size of the group, a digest of all rows that each rank of it got.
  std::map<int, std::vector<std::string>> digests_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_SHARES_H_
