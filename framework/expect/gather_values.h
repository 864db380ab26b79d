// Gives every rank the values of all, without using a process group.
//
//   const std::vector<int64_t> counts = lockstep::GatherValues(rows_seen);
//   EXPECT_THAT(counts, testing::ElementsAre(4, 3, 3));

#ifndef LOCKSTEP_EXPECT_GATHER_VALUES_H_
#define LOCKSTEP_EXPECT_GATHER_VALUES_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "c10/util/Type.h"
#include "lockstep/expect/group.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep {
namespace internal::inline expect {

// Fails to compile unless a `T` means the same in another process.
template <typename T>
void RequirePlainValue() {
  const auto require_each = []<typename... Parts>(const Parts&...) {
    (RequirePlainValue<Parts>(), ...);
  };
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                OneOf<T, absl::Duration, std::filesystem::path>) {
  } else if constexpr (kIsInstanceOf<T, std::variant>) {
    std::visit(require_each, T());
  } else if constexpr (TupleLike<T>) {
    std::apply(require_each, T());
  } else if constexpr (PlainStruct<T>) {
    WithFields(T(), require_each);
  } else if constexpr (kIsInstanceOf<T, std::optional> ||
                       requires(T container) { container.clear(); }) {
    RequirePlainValue<typename T::value_type>();
  } else {
    static_assert(sizeof(T) == 0,
                  "GatherValues() takes numbers, enums and std::string, alone "
                  "or in containers, tuples or plain structs. It takes no "
                  "pointer, view or tensor.");
  }
}

// Returns the `bytes` of each of the ranks, or none if this rank is not among
// them.
std::vector<std::string> GatherBytes(std::string_view type,
                                     std::string_view bytes,
                                     const Among& among);

}  // namespace internal::inline expect

// Returns the `value` of each rank in `among`, in the ascending order of their
// ranks. A value is a number, an enum or a std::string, or a container, tuple,
// optional, variant or plain struct of those.
//
// Each of those ranks must make the call, which blocks until all have. If their
// types differ, it throws on all of them. On any other rank it returns an empty
// list at once.
template <typename T>
std::vector<T> GatherValues(const T& value, const Among& among = {}) {
  static_cast<void>(&internal::RequirePlainValue<T>);
  std::vector<T> values;
  for (const std::string& bytes : internal::GatherBytes(
           c10::demangle_type<T>(), internal::ToBytes(value), among))
    values.push_back(internal::FromBytes<T>(bytes).value());
  return values;
}

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_GATHER_VALUES_H_
