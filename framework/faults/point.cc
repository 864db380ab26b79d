#include "lockstep/faults/point.h"

#include <string>

#include "lockstep/check/internal/common/journal.h"
#include "lockstep/faults/internal/injector.h"

namespace lockstep {

void FaultPoint(std::string_view name) {
  internal::Injector* const injector = internal::ActiveInjector();
  if (injector == nullptr) return;
  internal::AddToJournal(
      {.type = internal::JournalEntry::kPoint, .text = std::string(name)});
  injector->Pass(internal::MomentKind::kPoint, name);
}

}  // namespace lockstep
