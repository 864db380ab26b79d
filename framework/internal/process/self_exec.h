// Executes this program again in a role, such as that of a rank or a fork
// server.

#ifndef LOCKSTEP_INTERNAL_PROCESS_SELF_EXEC_H_
#define LOCKSTEP_INTERNAL_PROCESS_SELF_EXEC_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline process {

// Replaces this process by a new run of the program, in which
// TakeChannelOf(role) returns `channel`. The first argument is the program's
// name. `role` is a word in capitals.
//
// `under` is a shell's command that runs the program, such as "gdb --args".
[[noreturn]] void ExecuteSelf(std::string_view role,
                              const std::vector<std::string>& arguments,
                              Channel channel, std::string_view under = "");

// Returns nothing unless this process was executed for `role`. The programs
// that it starts do not inherit the role.
std::optional<Channel> TakeChannelOf(std::string_view role);

// Resets the signal settings, and marks all but the standard three file
// descriptors as close-on-exec, so that the next program inherits neither.
void ResetInheritedState();

// Opens /dev/null for each standard stream that this program inherited closed.
// Otherwise one of our own file descriptors would get its number, and receive
// what the program prints. Call this before opening anything.
void OpenClosedStandardStreams();

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_SELF_EXEC_H_
