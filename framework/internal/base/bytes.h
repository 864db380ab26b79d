// Plain structs as bytes, between the processes of one program.

#ifndef LOCKSTEP_INTERNAL_BASE_BYTES_H_
#define LOCKSTEP_INTERNAL_BASE_BYTES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include "lockstep/internal/base/fields.h"

namespace lockstep::internal::inline base {

template <typename T>
inline constexpr bool kIsVariant = false;
template <typename... Types>
inline constexpr bool kIsVariant<std::variant<Types...>> = true;

// `T` is a number, an enum, a string, or a vector, variant or plain struct of
// such.
template <typename T>
void AppendBytes(const T& value, std::string& bytes) {
  if constexpr (std::is_scalar_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else if constexpr (kIsVariant<T>) {
    AppendBytes(static_cast<uint8_t>(value.index()), bytes);
    std::visit([&](const auto& held) { AppendBytes(held, bytes); }, value);
  } else if constexpr (PlainStruct<T>) {
    WithFields(value, [&](const auto&... fields) {
      (AppendBytes(fields, bytes), ...);
    });
  } else {
    AppendBytes(static_cast<uint32_t>(value.size()), bytes);
    if constexpr (std::is_same_v<T, std::string>) {
      bytes += value;
    } else {
      for (const auto& element : value) AppendBytes(element, bytes);
    }
  }
}

template <typename T>
bool ConsumeBytes(std::string_view& bytes, T& value) {
  if constexpr (std::is_scalar_v<T>) {
    if (bytes.size() < sizeof(value)) return false;
    if (std::is_same_v<T, bool> && (bytes[0] & ~1) != 0) return false;
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(value));
    bytes.remove_prefix(sizeof(value));
    return true;
  } else if constexpr (kIsVariant<T>) {
    uint8_t index = 0;
    if (!ConsumeBytes(bytes, index)) return false;
    return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
      return ((index == kIndices &&
               ConsumeBytes(bytes, value.template emplace<kIndices>())) ||
              ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (PlainStruct<T>) {
    return WithFields(value, [&]<typename... Fields>(const Fields&... fields) {
      return (ConsumeBytes(bytes, const_cast<Fields&>(fields)) && ...);
    });
  } else {
    uint32_t size = 0;
    if (!ConsumeBytes(bytes, size) || size > bytes.size()) return false;
    if constexpr (std::is_same_v<T, std::string>) {
      value = bytes.substr(0, size);
      bytes.remove_prefix(size);
    } else {
      while (value.size() < size) {
        if (!ConsumeBytes(bytes, value.emplace_back())) return false;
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

// Nothing for bytes that are no `T`.
template <typename T>
std::optional<T> FromBytes(std::string_view bytes) {
  T value;
  if (!ConsumeBytes(bytes, value) || !bytes.empty()) return std::nullopt;
  return value;
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_BYTES_H_
