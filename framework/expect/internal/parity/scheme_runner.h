// Runs the user's Scheme on one rank of a parity check.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/parallel/sharded_access.h"

namespace lockstep::internal::inline expect {

// Every rank of the check has one. It runs the scheme's set-up, and then works
// out which elements of each whole tensor this rank holds: from its sharded
// units, or by passing a tensor of positions through Scheme::part. Step() runs
// the user's step and the optimizer, and returns this rank's loss, gradients,
// buffers and updated parameters as named tensors. The caller sends those to
// the lowest rank, where ReadStep() prepares them for the Reference.
class SchemeRunner {
 public:
  // Gives the model the reference's values, `start`, and runs the set-up.
  SchemeRunner(BoundModel given, const ModelState& start);

  bool has_own_update() const { return scheme_.update != nullptr; }

  // Finds where this rank's elements lie in the whole tensors. Fails if a name
  // or a shape does not fit the plain model.
  std::optional<Finding> Locate();

  // Returns the result of Locate() and the initial values, which the reference
  // is sent once.
  ModelState Placements() const;
  // Takes one step, and returns what the reference is sent after it.
  ModelState Step(const Batch& batch, const ParityOptions& options);

 private:
  // Which elements of the whole a tensor of this rank has.
  struct Placement {
    std::vector<int64_t> shape;  // The shape of the rank's tensor.
    // Each element's position in the whole, or -1 for padding. If this is
    // undefined, the elements are consecutive from `start`.
    at::Tensor positions;
    int64_t start = 0;

    // Flattens `tensor` and drops its padding. An undefined one counts as
    // zeros.
    at::Tensor ElementsOf(const at::Tensor& tensor,
                          const std::string& what) const;
  };

  struct Parameter {
    Slot slot;
    std::string name;  // Its name in the reference.
    Placement of_values;
    Placement of_gradient;
  };

  std::optional<Finding> LocateSlot(const Slot& slot, const std::string& name);

  const BoundModel given_;
  const ModelState& start_;
  std::vector<Slot> given_slots_;
  // Maps each further name of a tied parameter to its first name.
  std::map<std::string, std::string> first_names_;
  Scheme scheme_;
  std::vector<Parameter> parameters_;
  std::vector<Parameter> buffers_;  // Their `of_gradient` is unused.
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

// Decodes what `ranks` have `sent` after a step, using the `placements` that
// they sent at the start.
RanksStep ReadStep(const std::vector<ModelState>& sent,
                   const std::vector<ModelState>& placements,
                   const std::vector<int>& ranks);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_SCHEME_RUNNER_H_
