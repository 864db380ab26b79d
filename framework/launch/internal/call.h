// Serializes a call of a typed function, so that a worker can make it.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_CALL_H_
#define LOCKSTEP_LAUNCH_INTERNAL_CALL_H_

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/launch/internal/codec.h"
#include "lockstep/launch/portable.h"
#include "lockstep/launch/worker.h"

namespace lockstep::internal::inline launch {

struct WorkerCall {
  // Runs in the worker. Deserializes `arguments`, calls `ready`, calls the
  // function and returns its serialized result.
  Encoded (*make)(const Encoded& arguments, const Worker& worker,
                  absl::FunctionRef<void()> ready);
  Encoded arguments;  // The function, followed by its arguments.
};

// The type as which an argument is serialized. A Portable stays a Portable
// until it has arrived, even if the parameter is a holder or a shared pointer.
template <typename Parameter, typename Argument>
using Sent = std::conditional_t<
    kIsInstanceOf<std::decay_t<Argument>, Portable>,
    std::conditional_t<kIsInstanceOf<std::decay_t<Parameter>, std::optional>,
                       std::decay_t<Parameter>, std::decay_t<Argument>>,
    std::decay_t<Parameter>>;

template <typename Wanted, typename Arrived>
Wanted Receive(Reader& reader) {
  if constexpr (std::is_same_v<Wanted, Arrived> ||
                kIsInstanceOf<Wanted, Portable>) {
    return Read<Arrived>(reader);
  } else {
    static_assert(
        requires(Wanted held) { held.get(); },
        "Lockstep: a Portable<T> travels to a parameter that is a "
        "Portable<T>, a std::shared_ptr<T> or a module holder.");
    return Wanted(Read<Arrived>(reader).ptr());
  }
}

template <typename Result, typename... Parameters>
struct WorkerSignature {
  using Function = Result (*)(const Worker&, Parameters...);

  template <typename... Arrived>
  static Encoded Make(const Encoded& encoded, const Worker& worker,
                      absl::FunctionRef<void()> ready) {
    Reader reader(encoded);
    const auto function = Read<Function>(reader);
    std::tuple<std::decay_t<Parameters>...> arguments{
        Receive<std::decay_t<Parameters>, Arrived>(reader)...};
    ready();
    const auto call = [&](auto&... each) -> Result {
      return function(worker, std::forward<Parameters>(each)...);
    };
    if constexpr (std::is_void_v<Result>) {
      std::apply(call, arguments);
      return {};
    } else {
      return Encode<std::decay_t<Result>>(std::apply(call, arguments));
    }
  }
};

template <typename Result, typename... Parameters, typename... Arguments>
WorkerCall MakeCall(Result (*function)(const Worker&, Parameters...),
                    Arguments&&... arguments) {
  constexpr bool kCountFits = sizeof...(Parameters) == sizeof...(Arguments);
  static_assert(
      kCountFits,
      "Lockstep: a launch needs one argument for each parameter of its "
      "function after the Worker, also for those with defaults.");
  if constexpr (kCountFits) {
    Writer writer;
    Write(writer, function);
    // Converted arguments stay alive until all are written. Otherwise two could
    // get the same address, and the writer would take them for one object.
    [&](const Sent<Parameters, Arguments>&... sent) {
      (Write(writer, sent), ...);
    }(std::forward<Arguments>(arguments)...);
    return {&WorkerSignature<Result, Parameters...>::template Make<
                Sent<Parameters, Arguments>...>,
            std::move(writer).Finish()};
  } else {
    return {};
  }
}

template <typename Result, typename... Parameters>
std::type_identity<std::decay_t<Result>> ResultOf(
    Result (*function)(const Worker&, Parameters...));

template <typename Function>
constexpr bool RequireWorkerFunction() {
  if constexpr (RequirePlainFunction<Function>()) {
    constexpr bool kTakesWorker =
        requires(Function function) { ResultOf(+function); };
    static_assert(
        kTakesWorker,
        "Lockstep: the first parameter of a launched function must be "
        "`const lockstep::Worker&`.");
    return kTakesWorker;
  } else {
    return false;
  }
}

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_CALL_H_
