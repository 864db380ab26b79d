#include "lockstep/internal/process/terminal.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline process {
namespace {

void ComeToTheForeground(int terminal) {
  // Unless SIGTTOU is blocked, tcsetpgrp() would stop us.
  sigset_t stop;
  sigset_t before;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTTOU);
  pthread_sigmask(SIG_BLOCK, &stop, &before);
  tcsetpgrp(terminal, getpgrp());
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

TerminalLoan::TerminalLoan() {
  if (termios settings; tcgetpgrp(STDIN_FILENO) == getpgrp() &&
                        tcgetattr(STDIN_FILENO, &settings) == 0) {
    settings_ = settings;
  }
}

TerminalLoan::~TerminalLoan() {
  if (!settings_) return;
  ComeToTheForeground(STDIN_FILENO);
  tcsetattr(STDIN_FILENO, TCSANOW, &*settings_);
}

void TakeTerminal() {
  const Fd terminal(open("/dev/tty", O_RDWR | O_CLOEXEC));
  if (!terminal.valid()) return;
  ComeToTheForeground(terminal.get());
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    dup2(terminal.get(), stream);
  }
}

}  // namespace lockstep::internal::inline process
