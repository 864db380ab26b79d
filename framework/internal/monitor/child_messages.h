// The messages that any monitored child sends to its parent, whether it is a
// rank of a test or a worker of a launch. A `raw_stack` is the text of a
// RawStack.

#ifndef LOCKSTEP_INTERNAL_MONITOR_CHILD_MESSAGES_H_
#define LOCKSTEP_INTERNAL_MONITOR_CHILD_MESSAGES_H_

#include <sys/types.h>

#include <cstddef>
#include <string>
#include <variant>

namespace lockstep::internal::inline monitor {

// Longer texts lose their middle, so that every message fits in a Channel.
inline constexpr size_t kMaxTextBytes = size_t{64} * 1024;
inline constexpr size_t kMaxNameBytes = 4096;  // For files, types and keys.

namespace crash_report {

struct FatalSignal {
  int signal = 0;
};

// A signal handler of the program's own has repaired the fault that the child
// reported as a FatalSignal.
struct Recovered {};

// Where the child was at a fatal signal, or at a premature exit().
struct FinalStack {
  std::string raw_stack;
};

// The reply to kStackRequestSignal.
struct RequestedStack {
  std::string raw_stack;
};

// After that reply, each other thread sends this. One with the thread 0 ends
// the list.
struct ThreadStack {
  int thread = 0;
  std::string raw_stack;
};

// The child has called std::terminate().
struct Terminated {
  std::string reason;
};

struct SanitizerReport {
  std::string summary;
};

}  // namespace crash_report

// What a child may have to send from a signal handler.
using CrashReport =
    std::variant<crash_report::FatalSignal, crash_report::Recovered,
                 crash_report::FinalStack, crash_report::RequestedStack,
                 crash_report::ThreadStack, crash_report::Terminated,
                 crash_report::SanitizerReport>;

// The child has reached Lockstep's code.
struct ChildStarted {
  pid_t pid = 0;
};

// The user's code has let an exception escape.
struct ExceptionThrown {
  std::string type;
  std::string message;
  std::string raw_stack;
  bool already_reported = false;  // See AlreadyReported.
};

// The messages of one kind of child: the common ones, and then its own.
template <typename... Own>
using ChildMessage =
    std::variant<CrashReport, ChildStarted, ExceptionThrown, Own...>;

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_CHILD_MESSAGES_H_
