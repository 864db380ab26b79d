// Finds the tensors that a new unit would own, and checks that it can shard
// them.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_
#define LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_

#include <string>

#include "lockstep/parallel/internal/replicas.h"

namespace lockstep::internal::inline parallel {

// The tensors of a module, except those in units within it. Each is listed
// once.
struct UnitContents {
  NamedTensors parameters;
  NamedTensors buffers;
  // Weights that the module's layers use through a tie, but that are not among
  // its `parameters`.
  NamedTensors borrowed;
};

UnitContents ContentsOf(const torch::nn::Module& module);

// Throws c10::Error, and names the parameters, if they cannot be sharded, as
// when that would break a tie.
void RequireShardable(const torch::nn::Module& module,
                      const UnitContents& contents);

// Throws the error for a tie that crosses units. `other` must already be
// quoted.
[[noreturn]] void RefuseTie(const std::string& name, const std::string& other);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_
