// Questions about types, for code that serializes or prints any value.

#ifndef LOCKSTEP_INTERNAL_BASE_TRAITS_H_
#define LOCKSTEP_INTERNAL_BASE_TRAITS_H_

#include <tuple>
#include <type_traits>

namespace lockstep::internal::inline base {

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsInstanceOf = false;
template <template <typename...> typename Template, typename... Types>
inline constexpr bool kIsInstanceOf<Template<Types...>, Template> = true;

// A pair, a tuple or an array.
template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <typename T, typename... Types>
concept OneOf = (std::is_same_v<T, Types> || ...);

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_TRAITS_H_
