#include "lockstep/faults/point.h"

#include <string>

#include "lockstep/check/journal.h"
#include "lockstep/faults/injector.h"

namespace lockstep {

void FaultPoint(std::string_view name) {
  internal::Injector* const injector = internal::ActiveInjector();
  if (injector == nullptr) return;
  internal::AddToJournal(
      {.type = internal::Entry::kPoint, .text = std::string(name)});
  injector->Pass(internal::Occasion::kPoint, name);
}

}  // namespace lockstep
