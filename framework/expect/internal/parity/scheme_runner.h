// One rank's share of the scheme that a parity check tests.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/harness/internal/common/finding.h"
#include "lockstep/parallel/sharded_access.h"

namespace lockstep::internal::inline expect {

class SchemeRunner {
 public:
  // Gives the model the reference's values, `start`, and runs the set-up.
  SchemeRunner(BoundModel given, const ModelState& start);

  bool has_own_update() const { return scheme_.update != nullptr; }

  // Finds where this rank's elements are in the whole.
  std::optional<Finding> Locate();

  // What the reference is sent once, and after each step, for ReadStep().
  ModelState Placements() const;
  ModelState Step(const Batch& batch, const ParityOptions& options);

 private:
  // Which elements of the whole a tensor of this rank has.
  struct Placement {
    std::vector<int64_t> shape;  // Of that tensor.
    at::Tensor positions;        // In that shape, -1 for padding. If undefined:
    int64_t start = 0;           // they follow each other from here.

    // Without the padding, in one row. Undefined counts as zeros.
    at::Tensor ElementsOf(const at::Tensor& tensor,
                          const std::string& what) const;
  };

  struct Parameter {
    Slot slot;
    std::string name;  // In the reference.
    Placement of_values;
    Placement of_gradient;
  };

  std::optional<Finding> LocateSlot(const Slot& slot, const std::string& name);

  const BoundModel given_;
  const ModelState& start_;
  std::vector<Slot> given_slots_;
  std::map<std::string, std::string> first_names_;  // Of tied parameters.
  Scheme scheme_;
  std::vector<Parameter> parameters_;
  std::vector<Parameter> buffers_;  // Without `of_gradient`.
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

// What `ranks` have `sent`, at the `placements` that they sent at first.
RanksStep ReadStep(const std::vector<ModelState>& sent,
                   const std::vector<ModelState>& placements,
                   const std::vector<int>& ranks);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_
