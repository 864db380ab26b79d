#include "lockstep/internal/stacks/exception_text.h"

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <memory>
#include <typeinfo>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/already_reported.h"
#include "lockstep/internal/stacks/throw_watch.h"

namespace lockstep::internal::inline stacks {
namespace {

// Follows std::throw_with_nested() down to the first cause.
void AddMessage(const std::exception& exception, ExceptionText& text) {
  text.message =
      message_of != nullptr ? message_of(exception) : exception.what();
  text.already_reported =
      dynamic_cast<const AlreadyReported*>(&exception) != nullptr;
  const auto* outer = dynamic_cast<const std::nested_exception*>(&exception);
  if (outer == nullptr || !outer->nested_ptr()) return;
  RunWatched([&] { outer->rethrow_nested(); },
             [&](const ExceptionText& inner) {
               absl::StrAppend(&text.message, "\ncaused by ", inner.ToString());
               text.already_reported |= inner.already_reported;
             });
}

ExceptionText Describe(const std::type_info& type, void* object) {
  ExceptionText text{.type = NameOf(type)};
  // Like a catch clause, this adjusts `object` to point to the wanted base
  // class.
  const auto is = [&](const std::type_info& wanted) {
    return wanted.__do_catch(&type, &object, 1);
  };
  if (is(typeid(std::exception))) {
    AddMessage(*static_cast<const std::exception*>(object), text);
  } else if (is(typeid(std::string))) {
    text = {.type = "std::string",
            .message = *static_cast<const std::string*>(object)};
  } else if (is(typeid(const char*)) && object != nullptr) {
    text.message = static_cast<const char*>(object);
  } else {
    text.message = "It is no std::exception, so it has no message.";
  }
  return text;
}

}  // namespace

std::string NameOf(const std::type_info& type) {
  int status = 0;
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, &status), &std::free);
  return name ? name.get() : type.name();
}

void RunWatched(absl::FunctionRef<void()> action,
                absl::FunctionRef<void(const ExceptionText&)> on_throw) {
  const auto describe = [&](const std::type_info& type, void* object) {
    on_throw(Describe(type, object));
  };
  const ThrowWatcher watcher = describe;
  const absl::Cleanup restore = [outer =
                                     std::exchange(throw_watcher, &watcher)] {
    throw_watcher = outer;
  };
  try {
    action();
  } catch (const Watched&) {
    std::abort();
  } catch (...) {  // NOLINT(bugprone-empty-catch): on_throw has had it.
  }
}

ExceptionText DescribeCurrentException() {
  ExceptionText text;
  RunWatched([] { throw; }, [&](const ExceptionText& seen) { text = seen; });
  return text;
}

}  // namespace lockstep::internal::inline stacks
