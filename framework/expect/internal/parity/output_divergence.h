// Compares the ranks' parts of an output with the reference's, and looks for
// what explains a difference. These are pure functions.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_DIVERGENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_DIVERGENCE_H_

#include <optional>
#include <vector>

#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/internal/parity/output_reference.h"

namespace lockstep::internal::inline expect {

// Returns nothing if rounding on `world` ranks can explain all `parts`.
std::optional<Divergence> FindOutputDivergence(const ReferenceOutput& output,
                                               std::vector<RankPart> parts,
                                               const NamedInputs& inputs,
                                               int world);

// Whether the noise is so large that an output of zeros would pass. That is no
// surprise in a few elements, which may be near zero by chance, so it is false
// for those.
bool IsLostInNoise(const ReferenceOutput& output, int world);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_DIVERGENCE_H_
