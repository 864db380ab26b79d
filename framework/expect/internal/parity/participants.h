// How the ranks of a parity check exchange tensors and findings.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_PARTICIPANTS_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_PARTICIPANTS_H_

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/expect/internal/check_macro.h"
#include "lockstep/parallel/tensor_types.h"

namespace lockstep::internal::inline expect {

// The ranks of one check, whose lowest is the leader. They exchange data
// through the supervisor, never through a process group. All of them must make
// each call, which blocks until they have.
class Participants {
 public:
  // `call` names the check in reports, and must outlive this object.
  Participants(std::string_view call, std::vector<int> ranks)
      : call_(call), ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }
  bool is_leader() const;

  // With this barrier first, a report shows a waiting rank in this check, and
  // not in another that the check goes on to use.
  void Meet() const;

  // Returns the `tensors` of every rank on the leader, and nothing on the
  // others.
  std::vector<ModelState> Gather(const ModelState& tensors) const;

  // Returns the leader's `tensors` on every rank.
  ModelState Broadcast(const ModelState& tensors) const;

  // Returns the leader's batch on every rank. A tensor that the leader has on a
  // GPU arrives on the receiver's own device.
  Batch Broadcast(const Batch& batch) const;

  // Returns, on every rank, the finding of the lowest rank that has one.
  CheckResult FirstFinding(const CheckResult& finding) const;

  // Runs `work` on the leader, and returns its result on every rank. The
  // leader's generators are restored, so that they stay in step with those of
  // the others.
  CheckResult OnLeader(absl::FunctionRef<CheckResult()> work) const;

 private:
  const std::string_view call_;
  const std::vector<int> ranks_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_PARTICIPANTS_H_
