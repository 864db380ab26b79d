#include "lockstep/groups/internal/error_text.h"

#include "c10/util/Exception.h"

namespace lockstep::internal::inline groups {

std::string MessageWithoutStack(const std::exception& exception) {
  const auto* error = dynamic_cast<const c10::Error*>(&exception);
  const std::string message =
      error != nullptr ? error->what_without_backtrace() : exception.what();
  // Autograd and futures pass an error on as text, with its stack.
  return message.substr(0, message.find("\nframe #0: "));
}

}  // namespace lockstep::internal::inline groups
