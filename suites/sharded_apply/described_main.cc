// Runs the suite on the machine that the variable MACHINE describes.

#include <cstdlib>
#include <string_view>

#include "lockstep/lockstep.h"

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  const char* const variable = std::getenv("MACHINE");
  const std::string_view wanted = variable == nullptr ? "" : variable;
  lockstep::Machine machine = lockstep::ThisMachine();
  if (wanted == "not distributed")
    machine.features.erase(lockstep::Feature::kDistributed);
  if (wanted == "address sanitizer")
    machine.sanitizers.insert(lockstep::Sanitizer::kAddress);
  const lockstep::ScopedMachine described(machine);
  return RUN_ALL_TESTS();
}
