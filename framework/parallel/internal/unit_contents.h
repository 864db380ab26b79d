// What a new unit would take of a module, and whether it can.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_
#define LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_

#include <string>

#include "lockstep/parallel/internal/replicas.h"

namespace lockstep::internal::inline parallel {

// Of the modules that lie in no unit within it. Each tensor is there once.
struct UnitContents {
  NamedTensors parameters;
  NamedTensors buffers;
  // Weights that its layers use through a tie, and that are none of those.
  NamedTensors borrowed;
};

UnitContents ContentsOf(const torch::nn::Module& module);

// Throws c10::Error, with the names, if to cut them would break a tie.
void RequireShardable(const torch::nn::Module& module,
                      const UnitContents& contents);

// `other` is in quotes already.
[[noreturn]] void RefuseTie(const std::string& name, const std::string& other);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_UNIT_CONTENTS_H_
