// How a Portable is serialized: the receiver calls its factory again, and gives
// the new object the original's state.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_
#define LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/launch/internal/codec.h"

namespace lockstep::internal::inline launch {

// These serialize a module's parameters, its buffers and each submodule's
// training flag. Reading throws if the two modules differ in their names or
// ties.
void WriteModule(Writer& writer, const torch::nn::Module& module);
void ReadModule(Reader& reader, torch::nn::Module& module);

// Runs `action`, and then restores the state of LibTorch's CPU generator.
void KeepingGenerator(absl::FunctionRef<void()> action);

template <typename T>
concept IsModule = std::is_convertible_v<T*, const torch::nn::Module*>;

template <typename T>
concept HasState = requires(T object) { object.SaveState(); };

// Converts each type that a factory may return to a shared pointer.
template <typename T>
std::shared_ptr<T> Own(std::shared_ptr<T> object) {
  return object;
}
template <typename T>
std::shared_ptr<T> Own(std::unique_ptr<T> object) {
  return object;
}
template <typename Holder>
auto Own(const Holder& holder)
    -> std::shared_ptr<typename Holder::ContainedType> {
  return holder.ptr();
}

// An object together with the call that made it, with their types erased.
struct Rebuildable {
  std::shared_ptr<void> object;
  // The factory and its arguments, of a type that `send` knows.
  std::shared_ptr<const void> call;
  // Writes a Receiver function, and then the data which that function reads.
  void (*send)(Writer& writer, const Rebuildable& original) = nullptr;
};

// Builds the object in the receiving process. It assigns `rebuilt` before it
// reads the object's state, because that state may refer to the object.
using Receiver = void (*)(Reader& reader, Rebuildable& rebuilt);

template <typename Made, typename... Parameters>
class Factory {
 public:
  using Object = decltype(Own(std::declval<Made>()))::element_type;
  using Invocation = std::pair<Made (*)(Parameters...),
                               std::tuple<std::decay_t<Parameters>...>>;

  static Rebuildable Make(Invocation invocation) {
    std::shared_ptr<const void> call;
    if constexpr (IsModule<Object>) {
      call = std::make_shared<Kept>(DeepCopy(Encode(invocation)));
    } else {
      call = std::make_shared<Kept>(invocation);
    }
    return {Call(std::move(invocation)), std::move(call), Send};
  }

 private:
  // A module's factory arguments are kept as a serialized deep copy, so that
  // nothing of a module is shared, or changed by building it again. Those of
  // any other object are sent with the values that they have at that time.
  using Kept = std::conditional_t<IsModule<Object>, Encoded, Invocation>;

  static std::shared_ptr<Object> Call(Invocation invocation) {
    std::shared_ptr<Object> object = Own(std::apply(
        [&](auto&... each) {
          return invocation.first(std::forward<Parameters>(each)...);
        },
        invocation.second));
    if (!object)
      throw std::invalid_argument("a factory returned a null pointer");
    return object;
  }

  static void Send(Writer& writer, const Rebuildable& original) {
    Write<Receiver>(writer, Receive);
    Write(writer, *static_cast<const Kept*>(original.call.get()));
    [[maybe_unused]] auto& object =
        *static_cast<Object*>(original.object.get());
    if constexpr (IsModule<Object>) WriteModule(writer, object);
    if constexpr (HasState<Object>) {
      writer.Privately([&] { Write(writer, object.SaveState()); });
    }
  }

  static void Receive(Reader& reader, Rebuildable& rebuilt) {
    const auto call = std::make_shared<const Kept>(Read<Kept>(reader));
    KeepingGenerator([&] {
      if constexpr (IsModule<Object>) {
        rebuilt = {Call(Decode<Invocation>(DeepCopy(*call))), call, Send};
      } else {
        rebuilt = {Call(*call), call, Send};
      }
    });
    [[maybe_unused]] auto& object = *static_cast<Object*>(rebuilt.object.get());
    if constexpr (IsModule<Object>) ReadModule(reader, object);
    if constexpr (HasState<Object>) {
      object.LoadState(
          Read<std::decay_t<decltype(object.SaveState())>>(reader));
    }
  }
};

void WriteRebuildable(Writer& writer, const Rebuildable& original);
Rebuildable ReadRebuildable(Reader& reader);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_
