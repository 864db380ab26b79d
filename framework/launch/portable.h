// Objects that another process can build again: modules, callbacks, plugins.
//
//   Net MakeNet(int width) { return Net(width); }
//
//   lockstep::Portable<NetImpl> net = lockstep::FromFactory(MakeNet, 128);
//   torch::nn::init::zeros_(net->head->bias);
//   launcher.Run([](const lockstep::Worker&, Net net) { ... }, net);
//
// The receiver calls the factory with the same arguments, which leaves
// LibTorch's generator as it was, and gives the result the original's state:
//
// - Of a module, the parameters and buffers as private copies on the CPU, views
//   intact, with their requires_grad and the training flags. No gradients.
// - Of any object with `State SaveState()` and `LoadState(State)`, a copy of
//   that state. The type that the factory returns must have them: if that is a
//   base class, make them virtual there.
//
// The factory must make the structure: all members, and all ties between
// weights. If the original has others, the receiver throws and names them.

#ifndef LOCKSTEP_LAUNCH_PORTABLE_H_
#define LOCKSTEP_LAUNCH_PORTABLE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/launch/internal/rebuild.h"

namespace lockstep {

// A shared pointer that remembers how its object was made. May be null.
template <typename T>
class Portable {
 public:
  Portable() = default;

  template <typename Derived>
    requires std::is_convertible_v<Derived*, T*>
  // NOLINTNEXTLINE(google-explicit-constructor)
  Portable(const Portable<Derived>& other)
      : whole_(other.whole_), part_(other.part_) {}

  // For Lockstep's own use.
  Portable(internal::Rebuildable whole, T* part)
      : whole_(std::move(whole)), part_(part) {}

  T* get() const { return part_; }
  T* operator->() const { return part_; }
  T& operator*() const { return *part_; }
  explicit operator bool() const { return part_ != nullptr; }
  std::shared_ptr<T> ptr() const { return {whole_.object, part_}; }

 private:
  template <typename>
  friend class Portable;
  friend struct internal::Codec<Portable>;

  internal::Rebuildable whole_;
  T* part_ = nullptr;
};

namespace internal::inline launch {

template <typename F>
concept PlainFunction = requires(F function) {
  +function;
} && std::is_function_v<std::remove_pointer_t<decltype(+std::declval<F>())>>;

template <typename F>
constexpr bool RequirePlainFunction() {
  static_assert(
      PlainFunction<F>,
      "Lockstep: this function cannot travel to another process. It must "
      "be a plain function, or a lambda that captures nothing and has no "
      "auto parameter. Pass what it needs as arguments.");
  return PlainFunction<F>;
}

template <typename Made, typename... Parameters, typename... Arguments>
auto CallFactory(Made (*function)(Parameters...), Arguments&&... arguments) {
  using Maker = Factory<Made, Parameters...>;
  using Object = Maker::Object;
  const Rebuildable made =
      Maker::Make({function, std::tuple<std::decay_t<Parameters>...>(
                                 std::forward<Arguments>(arguments)...)});
  return Portable<Object>(made, static_cast<Object*>(made.object.get()));
}

template <typename T>
using StringIfText =
    std::conditional_t<std::is_convertible_v<T, const char*>, std::string, T>;

template <typename T, typename... Arguments>
auto Construct(Arguments... arguments) {
  if constexpr (requires { typename T::ContainedType; }) {
    return std::make_shared<typename T::ContainedType>(std::move(arguments)...);
  } else {
    return std::make_shared<T>(std::move(arguments)...);
  }
}

template <typename T>
struct Codec<Portable<T>> {
  static void Write(Writer& writer, const Portable<T>& portable) {
    internal::Write(writer, static_cast<bool>(portable));
    if (!portable) return;
    WriteRebuildable(writer, portable.whole_);
    internal::Write(writer,
                    reinterpret_cast<const char*>(portable.part_) -
                        static_cast<const char*>(portable.whole_.object.get()));
  }

  static Portable<T> Read(Reader& reader) {
    if (!internal::Read<bool>(reader)) return {};
    Rebuildable whole = ReadRebuildable(reader);
    char* part = static_cast<char*>(whole.object.get()) +
                 internal::Read<std::ptrdiff_t>(reader);
    return {std::move(whole), reinterpret_cast<T*>(part)};
  }
};

}  // namespace internal::inline launch

// Calls `factory`, which returns a module holder, a std::shared_ptr or a
// std::unique_ptr. Its parameters must be types that travel: see launcher.h.
// Tensors among them are copied for a module, and otherwise shared.
template <typename Function, typename... Arguments>
auto FromFactory(Function factory, Arguments&&... arguments) {
  if constexpr (internal::RequirePlainFunction<Function>()) {
    return internal::CallFactory(+factory,
                                 std::forward<Arguments>(arguments)...);
  }
}

// Like FromFactory(), with a constructor of `T` as the factory. `T` may be a
// holder: MakePortable<torch::nn::Linear>(3, 4) gives a Portable<LinearImpl>.
template <typename T, typename... Arguments>
auto MakePortable(Arguments... arguments) {
  return FromFactory(
      &internal::Construct<T, internal::StringIfText<Arguments>...>,
      std::move(arguments)...);
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_PORTABLE_H_
