// Executes this program again, to play a role.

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

// Returns nothing unless this process was executed for `role`. Programs that it
// starts in turn were not.
std::optional<Channel> TakeChannelOf(std::string_view role);

// Keeps this process's signal settings, and descriptors other than the standard
// three, from the program that it executes next.
void ShedInheritance();

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_SELF_EXEC_H_
