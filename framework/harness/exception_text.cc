#include "lockstep/harness/exception_text.h"

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <typeinfo>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/adapter.h"

namespace lockstep::internal {
namespace {

// Follows std::throw_with_nested() down to the first cause.
std::string MessageOf(const std::exception& exception) {
  std::string message = linked_adapter != nullptr
                            ? linked_adapter->MessageOf(exception)
                            : exception.what();
  const auto* outer = dynamic_cast<const std::nested_exception*>(&exception);
  if (outer == nullptr || !outer->nested_ptr()) return message;
  try {
    outer->rethrow_nested();
  } catch (...) {
    const ExceptionText inner = DescribeCurrentException();
    absl::StrAppend(&message, "\ncaused by ", inner.type, ": ", inner.message);
  }
  return message;
}

}  // namespace

ExceptionText DescribeCurrentException() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  if (type == nullptr) return {.type = "a foreign exception"};
  ExceptionText text{.type = type->name()};
  int status = 0;
  if (char* name =
          abi::__cxa_demangle(type->name(), nullptr, nullptr, &status)) {
    text.type = name;
    std::free(name);
  }
  try {
    throw;
  } catch (const std::exception& exception) {
    text.message = MessageOf(exception);
  } catch (const std::string& message) {
    text = {.type = "std::string", .message = message};
  } catch (const char* message) {
    text.message = message != nullptr ? message : "";
  } catch (...) {
    text.message = "It is no std::exception, so it has no message.";
  }
  return text;
}

}  // namespace lockstep::internal
