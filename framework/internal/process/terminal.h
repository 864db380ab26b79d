// Lends the terminal to a descendant in another process group, such as a
// debugger.

#ifndef LOCKSTEP_INTERNAL_PROCESS_TERMINAL_H_
#define LOCKSTEP_INTERNAL_PROCESS_TERMINAL_H_

#include <termios.h>

#include <optional>

namespace lockstep::internal::inline process {

// While this object lives, a descendant may call TakeTerminal(). The destructor
// takes the terminal back, and restores its settings.
class TerminalLoan {
 public:
  TerminalLoan();
  TerminalLoan(const TerminalLoan&) = delete;
  ~TerminalLoan();

  // Returns whether stdin is a terminal with this process in its foreground.
  bool granted() const { return settings_.has_value(); }

 private:
  std::optional<termios> settings_;
};

// Puts this process's group in the foreground, and makes the terminal its
// three standard streams.
void TakeTerminal();

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_TERMINAL_H_
