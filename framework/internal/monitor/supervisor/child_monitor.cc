#include "lockstep/internal/monitor/supervisor/child_monitor.h"

#include <csignal>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/monitor/crash_handler.h"

namespace lockstep::internal::inline monitor {

void ChildMonitor::ReadEventsFor(absl::Duration limit,
                                 absl::FunctionRef<bool()> done) {
  const absl::Duration until = Uptime() + limit;
  while (!NothingToAwait() && !done() && Uptime() < until) ReadEvents(until);
}

void ChildMonitor::RequestStacks(absl::FunctionRef<bool()> all_answered) {
  SignalAll(kStackRequestSignal);
  ReadEventsFor(absl::Milliseconds(500), all_answered);
}

void ChildMonitor::Terminate() {
  SignalAll(SIGTERM);
  ReadEventsFor(absl::Milliseconds(200), [] { return false; });
}

}  // namespace lockstep::internal::inline monitor
