// Turns an absl::Status into an exception, for the libraries that users call
// alongside LibTorch.

#ifndef LOCKSTEP_INTERNAL_BASE_OR_THROW_H_
#define LOCKSTEP_INTERNAL_BASE_OR_THROW_H_

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep::internal::inline base {

inline void OrThrow(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(message);
  throw std::runtime_error(message);
}

template <typename T>
T OrThrow(absl::StatusOr<T> value) {
  OrThrow(value.status());
  return *std::move(value);
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_OR_THROW_H_
