// Serializes the arguments and results of a launch. A type that this file can
// serialize is said to "travel". Both ends are the same build of one program,
// so the bytes have no version and must not be stored.
//
// Write() and Read() pick a rule for a type at compile time, in this order: a
// specialisation of Codec, the raw bytes of a scalar, the size and elements of
// a container, or the fields of a plain struct. Any other type is a compile
// error that says what to do. Tensors are not copied into the bytes: the Writer
// lists them separately, so that they can be sent in shared memory.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_CODEC_H_
#define LOCKSTEP_LAUNCH_INTERNAL_CODEC_H_

#include <array>
#include <chrono>
#include <complex>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "ATen/core/Tensor.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/fields.h"
#include "lockstep/internal/base/traits.h"
#include "lockstep/launch/internal/wire.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep::internal::inline launch {

// A type that is serialized as its raw bytes.
template <typename T>
concept Scalar =
    std::is_arithmetic_v<T> || std::is_enum_v<T> ||
    kIsInstanceOf<T, std::complex> || kIsInstanceOf<T, c10::complex> ||
    kIsInstanceOf<T, std::chrono::duration> ||
    OneOf<T, c10::Half, c10::BFloat16, c10::Device, absl::Duration, absl::Time>;

template <typename T>
inline constexpr bool kIsInstance = false;
template <template <typename...> class Template, typename... Arguments>
inline constexpr bool kIsInstance<Template<Arguments...>> = true;
template <template <typename, auto, typename...> class Template,
          typename Element, auto kSize, typename... Rest>
inline constexpr bool kIsInstance<Template<Element, kSize, Rest...>> = true;

// Rules out a class that derives from a container, and a container whose
// comparator or hasher has state. Those may have fields, which would be lost.
template <typename T>
concept OnlyElements = kIsInstance<T> && !std::is_aggregate_v<T> && !requires {
  requires !std::is_empty_v<typename T::key_compare>;
} && !requires { requires !std::is_empty_v<typename T::hasher>; };

// A container that owns its elements, unlike a view or a span.
template <typename T>
concept Container = std::ranges::sized_range<T> && OnlyElements<T> &&
                    std::is_default_constructible_v<T> &&
                    requires(T container, T::value_type element) {
                      container.insert(container.end(), std::move(element));
                    };

template <typename T>
concept ScalarArray = std::ranges::contiguous_range<T> &&
                      std::is_arithmetic_v<std::ranges::range_value_t<T>> &&
                      requires(T container) { container.resize(0); };

// A torch::nn module, its holder, or a pointer to it.
template <typename T>
concept AnyModule = std::is_convertible_v<T*, const torch::nn::Module*> ||
                    requires(const T& held, const torch::nn::Module* module) {
                      module = held.get();
                    };

// Specialised for the types that need more than the rules below.
template <typename T>
struct Codec;

template <typename T>
concept HasCodec = requires { &Codec<T>::Read; };

template <typename T>
void Write(Writer& writer, const T& value);

template <typename T>
T Read(Reader& reader);

template <typename T, typename... Parts>
T ReadParts(Reader& reader, TypeList<Parts...> /*parts*/) {
  static_cast<void>(reader);
  // Braces, unlike parentheses, evaluate the reads from left to right.
  return T{Read<std::remove_cv_t<Parts>>(reader)...};
}

template <typename T>
void Refuse() {
  static_assert(
      !AnyModule<T>,
      "Lockstep: a module cannot travel to another process by itself, "
      "as it must be built again there. Make it with "
      "lockstep::FromFactory() or lockstep::MakePortable().");
  static_assert(
      AnyModule<T>,
      "Lockstep: this type cannot travel to another process. Numbers, "
      "enums, strings, containers, tensors, functions, Portable objects "
      "and plain structs of up to 20 of these can. Pointers, references, "
      "views, C arrays, derived structs, std::function and capturing lambdas "
      "cannot.");
}

template <typename T>
void Write(Writer& writer, const T& value) {
  if constexpr (HasCodec<T>) {
    Codec<T>::Write(writer, value);
  } else if constexpr (Scalar<T>) {
    writer.Bytes(&value, sizeof(value));
  } else if constexpr (Container<T>) {
    Write<size_t>(writer, std::ranges::size(value));
    if constexpr (ScalarArray<T>) {
      writer.Bytes(value.data(), value.size() * sizeof(*value.data()));
    } else {
      for (const auto& element : value)
        Write<typename T::value_type>(writer, element);
    }
  } else if constexpr (PlainStruct<T>) {
    WithFields(value,
               [&](const auto&... fields) { (Write(writer, fields), ...); });
  } else {
    Refuse<T>();
  }
}

template <typename T>
T Read(Reader& reader) {
  if constexpr (HasCodec<T>) {
    return Codec<T>::Read(reader);
  } else if constexpr (Scalar<T>) {
    alignas(T) char bytes[sizeof(T)];
    reader.Bytes(sizeof(T)).copy(bytes, sizeof(T));
    return *std::launder(reinterpret_cast<T*>(bytes));
  } else if constexpr (Container<T>) {
    const auto size = Read<size_t>(reader);
    T container;
    if constexpr (ScalarArray<T>) {
      container.resize(size);
      const size_t bytes = size * sizeof(*container.data());
      reader.Bytes(bytes).copy(reinterpret_cast<char*>(container.data()),
                               bytes);
    } else {
      for (size_t i = 0; i < size; ++i) {
        container.insert(container.end(), Read<typename T::value_type>(reader));
      }
    }
    return container;
  } else if constexpr (PlainStruct<T>) {
    return ReadParts<T>(reader, FieldsOf<T>());
  } else {
    Refuse<T>();
    std::abort();
  }
}

template <typename T>
Encoded Encode(const T& value) {
  Writer writer;
  Write(writer, value);
  return std::move(writer).Finish();
}

template <typename T>
T Decode(const Encoded& encoded) {
  Reader reader(encoded);
  return Read<T>(reader);
}

template <>
struct Codec<CarriedTensor> {
  static void Write(Writer& writer, const CarriedTensor& carried) {
    writer.Tensor(carried);
  }
  static CarriedTensor Read(Reader& reader) { return reader.Tensor(); }
};

template <>
struct Codec<at::Tensor> {
  static void Write(Writer& writer, const at::Tensor& tensor) {
    writer.Tensor({.tensor = tensor, .shared = true});
  }
  static at::Tensor Read(Reader& reader) { return reader.Tensor().tensor; }
};

template <>
struct Codec<std::filesystem::path> {
  static void Write(Writer& writer, const std::filesystem::path& path) {
    internal::Write(writer, path.native());
  }
  static std::filesystem::path Read(Reader& reader) {
    return internal::Read<std::string>(reader);
  }
};

template <typename F>
  requires std::is_function_v<F>
struct Codec<F*> {
  static void Write(Writer& writer, F* function) {
    writer.Function(reinterpret_cast<AnyFunction>(function));
  }
  static F* Read(Reader& reader) {
    return reinterpret_cast<F*>(reader.Function());
  }
};

template <typename T>
struct Codec<std::optional<T>> {
  static void Write(Writer& writer, const std::optional<T>& value) {
    internal::Write(writer, value.has_value());
    if (value) internal::Write(writer, *value);
  }
  static std::optional<T> Read(Reader& reader) {
    if (!internal::Read<bool>(reader)) return std::nullopt;
    return std::optional<T>(std::in_place,
                            internal::Read<std::remove_cv_t<T>>(reader));
  }
};

template <typename Whole, typename... Parts>
struct TupleCodec {
  static void Write(Writer& writer, const Whole& value) {
    static_assert((!std::is_reference_v<Parts> && ...),
                  "Lockstep: a reference cannot travel to another process.");
    std::apply(
        [&](const auto&... parts) { (internal::Write(writer, parts), ...); },
        value);
  }
  static Whole Read(Reader& reader) {
    return ReadParts<Whole>(reader,
                            TypeList<std::remove_reference_t<Parts>...>());
  }
};

template <typename... Parts>
struct Codec<std::tuple<Parts...>>
    : TupleCodec<std::tuple<Parts...>, Parts...> {};

template <typename A, typename B>
struct Codec<std::pair<A, B>> : TupleCodec<std::pair<A, B>, A, B> {};

template <typename T, size_t kSize>
struct Codec<std::array<T, kSize>> {
  static void Write(Writer& writer, const std::array<T, kSize>& array) {
    for (const T& element : array) internal::Write(writer, element);
  }
  static std::array<T, kSize> Read(Reader& reader) {
    std::array<T, kSize> array{};
    for (T& element : array) element = internal::Read<T>(reader);
    return array;
  }
};

template <typename... Alternatives>
struct Codec<std::variant<Alternatives...>> {
  using Variant = std::variant<Alternatives...>;

  static void Write(Writer& writer, const Variant& value) {
    internal::Write(writer, value.index());
    std::visit([&](const auto& held) { internal::Write(writer, held); }, value);
  }
  static Variant Read(Reader& reader) {
    return From<0>(reader, internal::Read<size_t>(reader));
  }

  template <size_t kIndex>
  static Variant From(Reader& reader, size_t index) {
    if constexpr (kIndex + 1 < sizeof...(Alternatives)) {
      if (index > kIndex) return From<kIndex + 1>(reader, index);
    }
    return Variant(
        std::in_place_index<kIndex>,
        internal::Read<std::variant_alternative_t<kIndex, Variant>>(reader));
  }
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_CODEC_H_
