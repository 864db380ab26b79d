// A counter in a file, from which processes draw numbers.

#ifndef EXAMPLES_WITHOUT_LIBTORCH_TICKETS_H_
#define EXAMPLES_WITHOUT_LIBTORCH_TICKETS_H_

#include <filesystem>

namespace example {

// Returns 1, 2, 3 and so on, each to one caller in any process. Blocks while
// another draws. Throws std::system_error.
int DrawTicket(const std::filesystem::path& counter);

}  // namespace example

#endif  // EXAMPLES_WITHOUT_LIBTORCH_TICKETS_H_
