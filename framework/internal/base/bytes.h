// Serializes plain data, for messages between the processes of one program.
//
//   struct Greeting { std::string name; std::optional<int> rank; };
//   std::string bytes = ToBytes(Greeting{"a", 1});
//   std::optional<Greeting> greeting = FromBytes<Greeting>(bytes);
//
// A value may be a number, an enum, a string, a path, an absl::Duration, or an
// optional, a container, a tuple, a variant or a plain struct of such values.
// The format has no version, because both ends run the same binary.
//
// FromBytes() is safe on damaged input. It accepts any value of an enum, unless
// a function `bool IsValidEnum(TheEnum)` is declared beside that enum.

#ifndef LOCKSTEP_INTERNAL_BASE_BYTES_H_
#define LOCKSTEP_INTERNAL_BASE_BYTES_H_

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/time/time.h"
#include "lockstep/internal/base/fields.h"
#include "lockstep/internal/base/traits.h"

namespace lockstep::internal::inline base {

// Gives each piece of the serialized `value` to `write`, as a pointer and a
// size.
template <typename T>
void WritePieces(const T& value, auto& write) {
  if constexpr (std::is_scalar_v<T>) {
    write(&value, sizeof(value));
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    // The conversion saturates, so the extreme values stand for infinity.
    WritePieces(absl::ToInt64Nanoseconds(value), write);
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    WritePieces(value.native(), write);
  } else if constexpr (kIsInstanceOf<T, std::optional>) {
    WritePieces(value.has_value(), write);
    if (value) WritePieces(*value, write);
  } else if constexpr (kIsInstanceOf<T, std::variant>) {
    WritePieces(static_cast<uint8_t>(value.index()), write);
    std::visit([&](const auto& held) { WritePieces(held, write); }, value);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... parts) { (WritePieces(parts, write), ...); },
               value);
  } else if constexpr (PlainStruct<T>) {
    WithFields(value, [&](const auto&... fields) {
      (WritePieces(fields, write), ...);
    });
  } else {
    WritePieces(static_cast<uint32_t>(value.size()), write);
    if constexpr (std::is_same_v<T, std::string>) {
      write(value.data(), value.size());
    } else {
      for (const auto& element : value) WritePieces(element, write);
    }
  }
}

// Counts bytes, and also copies them if it has a destination.
struct PieceWriter {
  [[gnu::always_inline]] void operator()(const void* data, size_t bytes) {
    if (destination != nullptr) std::memcpy(destination + size, data, bytes);
    size += bytes;
  }

  char* destination = nullptr;
  size_t size = 0;
};

template <typename T>
void AppendBytes(const T& value, std::string& bytes) {
  PieceWriter counter;
  WritePieces(value, counter);
  const size_t start = bytes.size();
  bytes.resize(start + counter.size);
  PieceWriter writer{&bytes[start]};
  WritePieces(value, writer);
}

// The elements of a map have constant keys, which cannot be read into.
template <typename T>
struct MutableElement {
  using Type = T;
};
template <typename Key, typename Value>
struct MutableElement<std::pair<const Key, Value>> {
  using Type = std::pair<Key, Value>;
};

// Reads `value` from the front of `bytes`. Returns false if they are damaged.
template <typename T>
bool ConsumeBytes(std::string_view& bytes, T& value) {
  if constexpr (std::is_scalar_v<T>) {
    if (bytes.size() < sizeof(value)) return false;
    if (std::is_same_v<T, bool> && (bytes[0] & ~1) != 0) return false;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): size is known.
    std::memcpy(&value, bytes.data(), sizeof(value));
    bytes.remove_prefix(sizeof(value));
    if constexpr (requires { IsValidEnum(value); }) return IsValidEnum(value);
    return true;
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    int64_t nanoseconds = 0;
    if (!ConsumeBytes(bytes, nanoseconds)) return false;
    value = absl::Nanoseconds(nanoseconds);
    if (nanoseconds == INT64_MAX) value = absl::InfiniteDuration();
    if (nanoseconds == INT64_MIN) value = -absl::InfiniteDuration();
    return true;
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    std::string text;
    if (!ConsumeBytes(bytes, text)) return false;
    value = std::move(text);
    return true;
  } else if constexpr (kIsInstanceOf<T, std::optional>) {
    bool present = false;
    if (!ConsumeBytes(bytes, present)) return false;
    value.reset();
    return !present || ConsumeBytes(bytes, value.emplace());
  } else if constexpr (kIsInstanceOf<T, std::variant>) {
    uint8_t index = 0;
    if (!ConsumeBytes(bytes, index)) return false;
    return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
      return ((index == kIndices &&
               ConsumeBytes(bytes, value.template emplace<kIndices>())) ||
              ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (TupleLike<T>) {
    return std::apply(
        [&](auto&... parts) { return (ConsumeBytes(bytes, parts) && ...); },
        value);
  } else if constexpr (PlainStruct<T>) {
    return WithFields(value, [&]<typename... Fields>(const Fields&... fields) {
      return (ConsumeBytes(bytes, const_cast<Fields&>(fields)) && ...);
    });
  } else {
    uint32_t size = 0;
    if (!ConsumeBytes(bytes, size) || size > bytes.size()) return false;
    if constexpr (std::is_same_v<T, std::string>) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): as above.
      if (size > 0 || !value.empty()) value.assign(bytes.data(), size);
      bytes.remove_prefix(size);
    } else {
      value.clear();
      for (; size > 0; --size) {
        typename MutableElement<typename T::value_type>::Type element{};
        if (!ConsumeBytes(bytes, element)) return false;
        value.insert(value.end(), std::move(element));
      }
    }
    return true;
  }
}

template <typename T>
std::string ToBytes(const T& value) {
  std::string bytes;
  AppendBytes(value, bytes);
  return bytes;
}

// Returns nothing unless `bytes` are exactly one serialized `T`.
template <typename T>
std::optional<T> FromBytes(std::string_view bytes) {
  T value{};
  if (!ConsumeBytes(bytes, value) || !bytes.empty()) return std::nullopt;
  return value;
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_BYTES_H_
