// Plain structs as bytes, between the processes of one program.

#ifndef LOCKSTEP_CHECK_BYTES_H_
#define LOCKSTEP_CHECK_BYTES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "lockstep/process/fields.h"

namespace lockstep::internal {

// `T` is a number, an enum, a string, or a vector or plain struct of such.
template <typename T>
void AppendBytes(const T& value, std::string& bytes) {
  if constexpr (std::is_scalar_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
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

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_BYTES_H_
