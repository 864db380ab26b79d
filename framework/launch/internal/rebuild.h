// Builds an object again from its factory, and gives it the original's state.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_
#define LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/launch/internal/codec.h"

namespace lockstep::internal {

// Parameters, buffers and each submodule's training flag. Reading throws if the
// two modules differ in their names or ties.
void WriteModule(Writer& writer, const torch::nn::Module& module);
void ReadModule(Reader& reader, torch::nn::Module& module);

// Undoes the draws that `action` makes from LibTorch's CPU generator.
void KeepingGenerator(absl::FunctionRef<void()> action);

template <typename T>
concept IsModule = std::is_convertible_v<T*, const torch::nn::Module*>;

template <typename T>
concept HasState = requires(T object) { object.SaveState(); };

// What a factory may return.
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

// The pointers are to an object of the type that the factory returns.
struct Recipe {
  Encoded call;  // The factory and its arguments.
  std::shared_ptr<void> (*build)(const Encoded& call);
  void (*write_state)(Writer& writer, void* object);
  void (*read_state)(Reader& reader, void* object);
};

template <typename Made, typename... Parameters>
struct Factory {
  using Object = decltype(Own(std::declval<Made>()))::element_type;
  using Function = Made (*)(Parameters...);
  using Values = std::tuple<std::decay_t<Parameters>...>;

  static Recipe RecipeFor(Function function, const Values& arguments) {
    Encoded call = Encode(std::pair(function, arguments));
    // Nothing of a module is shared, nor changed by building it again.
    if (IsModule<Object>) call = DeepCopy(std::move(call));
    return {std::move(call), Build, WriteState, ReadState};
  }

  static std::shared_ptr<Object> Call(Function function, Values arguments) {
    std::shared_ptr<Object> object = Own(std::apply(
        [&](auto&... each) {
          return function(std::forward<Parameters>(each)...);
        },
        arguments));
    if (!object)
      throw std::invalid_argument("a factory returned a null pointer");
    return object;
  }

  static std::shared_ptr<void> Build(const Encoded& call) {
    auto [function, arguments] = Decode<std::pair<Function, Values>>(
        IsModule<Object> ? DeepCopy(call) : call);
    return Call(function, std::move(arguments));
  }

  static void WriteState([[maybe_unused]] Writer& writer,
                         [[maybe_unused]] void* object) {
    if constexpr (IsModule<Object>)
      WriteModule(writer, *static_cast<Object*>(object));
    if constexpr (HasState<Object>)
      Write(writer, static_cast<Object*>(object)->SaveState());
  }

  static void ReadState([[maybe_unused]] Reader& reader, void* untyped) {
    [[maybe_unused]] auto& object = *static_cast<Object*>(untyped);
    if constexpr (IsModule<Object>) ReadModule(reader, object);
    if constexpr (HasState<Object>) {
      object.LoadState(
          Read<std::decay_t<decltype(object.SaveState())>>(reader));
    }
  }
};

struct Rebuildable {
  std::shared_ptr<void> object;
  std::shared_ptr<const Recipe> recipe;
};

void WriteRebuildable(Writer& writer, const Rebuildable& original);
Rebuildable ReadRebuildable(Reader& reader);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_LAUNCH_INTERNAL_REBUILD_H_
