// A trial is one call on a backend. Its inputs are small integers, so its
// result is exact.

#ifndef LOCKSTEP_SUITES_BACKEND_TRIAL_H_
#define LOCKSTEP_SUITES_BACKEND_TRIAL_H_

#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::backend_suite {

enum class Op {
  kBroadcast,
  kAllReduce,
  kAllReduceCoalesced,
  kReduce,
  kAllGather,
  kAllGatherCoalesced,
  kAllGatherSingle,
  kAllGatherSingleCoalesced,
  kGather,
  kGatherSingle,  // Refused before LibTorch 2.14, which has no such call.
  kScatter,
  kReduceScatter,
  kReduceScatterSingle,
  kReduceScatterSingleCoalesced,
  kAllToAll,
  kAllToAllSingle,
  kAllToAllUneven,  // kAllToAllSingle with split sizes.
  kSendRecv,
  kSendRecvAnySource,
};

enum class Layout {
  kContiguous,
  kOffset,  // Contiguous, in the middle of a larger tensor.
  kEmpty,   // Without elements, on both sides of the call.
  kTransposed,
  kMixed,   // Transposed on the odd ranks alone.
  kGapped,  // Every other column of a larger tensor.
};

struct Trial {
  Op op = Op::kAllReduce;
  at::ScalarType dtype = at::kFloat;
  c10d::ReduceOp::RedOpType reduce = c10d::ReduceOp::SUM;
  // These are equal for a call that works in place.
  Layout input = Layout::kContiguous;
  Layout output = Layout::kContiguous;
};

// Ordered from the best to the worst.
enum class Outcome {
  kRight,
  kRefused,  // The call or its wait() throws.
  kWrong,    // No error, but a wrong result or a write outside the output.
  kUntried,  // It would crash or hang.
};

bool Reduces(Op op);
std::string_view NameOf(Op op);
std::string_view NameOf(Outcome outcome);
void PrintTo(const Trial& trial, std::ostream* out);

std::vector<Op> AllOps();

// Returns the trials of `op`. Each dtype is combined with each reduce op, and
// each layout with each dtype and each reduce op.
std::vector<Trial> TrialsOf(Op op);

struct Result {
  Outcome outcome = Outcome::kRight;
  std::string detail;
};

// Runs the trial and returns this rank's result. Every member must make the
// call, which blocks until the backend has completed it.
Result Try(const Trial& trial, c10d::Backend& backend, c10::Device device);

}  // namespace lockstep::backend_suite

#endif  // LOCKSTEP_SUITES_BACKEND_TRIAL_H_
