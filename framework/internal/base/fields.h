// Visits the fields of a plain struct, without any annotation on the struct.

#ifndef LOCKSTEP_INTERNAL_BASE_FIELDS_H_
#define LOCKSTEP_INTERNAL_BASE_FIELDS_H_

#include <cstddef>
#include <type_traits>
#include <utility>

namespace lockstep::internal::inline base {

inline constexpr size_t kMaxFields = 20;

template <typename... Types>
struct TypeList {};

// NOLINTBEGIN(google-explicit-constructor)
template <size_t>
struct AnyField {
  template <typename T>
  operator T() const;
};

template <typename Derived>
struct AnyBaseOf {
  template <typename T>
    requires(std::is_base_of_v<T, Derived> && !std::is_same_v<T, Derived>)
  operator T() const;
};
// NOLINTEND(google-explicit-constructor)

// Returns the largest number of values that can brace-initialise `T`. Each
// element of an array counts as one.
template <typename T, size_t kCount = kMaxFields + 1>
constexpr size_t CountInitialisers() {
  constexpr bool kFits =
      []<size_t... kIndices>(std::index_sequence<kIndices...>) {
        return requires { T{AnyField<kIndices>()...}; };
      }(std::make_index_sequence<kCount>());
  if constexpr (kFits || kCount == 0) {
    return kCount;
  } else {
    return CountInitialisers<T, kCount - 1>();
  }
}

template <typename T>
constexpr bool HasOnlyPlainFields() {
  constexpr size_t kCount = CountInitialisers<T>();
  if constexpr (kCount == 0 || kCount > kMaxFields) {
    return std::is_empty_v<T>;
  } else {
    // With parentheses there is no brace elision, so this fails if a field is
    // an array.
    return []<size_t... kIndices>(std::index_sequence<kIndices...>) {
      return std::is_constructible_v<T, AnyField<kIndices>...>;
    }(std::make_index_sequence<kCount>());
  }
}

// A struct with no constructor and no base class, whose fields are all public
// and are not C arrays, references or const.
template <typename T>
concept PlainStruct =
    std::is_class_v<T> && std::is_aggregate_v<T> &&
    std::is_move_assignable_v<T> && !requires { T{AnyBaseOf<T>()}; } &&
    HasOnlyPlainFields<T>();

// Returns visit(fields...).
template <PlainStruct T, typename Visit>
auto WithFields(const T& value, Visit visit) {
  constexpr size_t kCount = CountInitialisers<T>();
  if constexpr (std::is_empty_v<T>) return visit();

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LOCKSTEP_FIELDS_(count, ...)                        \
  if constexpr (kCount == (count) && !std::is_empty_v<T>) { \
    const auto& [__VA_ARGS__] = value;                      \
    return visit(__VA_ARGS__);                              \
  }
  LOCKSTEP_FIELDS_(1, a)
  LOCKSTEP_FIELDS_(2, a, b)
  LOCKSTEP_FIELDS_(3, a, b, c)
  LOCKSTEP_FIELDS_(4, a, b, c, d)
  LOCKSTEP_FIELDS_(5, a, b, c, d, e)
  LOCKSTEP_FIELDS_(6, a, b, c, d, e, f)
  LOCKSTEP_FIELDS_(7, a, b, c, d, e, f, g)
  LOCKSTEP_FIELDS_(8, a, b, c, d, e, f, g, h)
  LOCKSTEP_FIELDS_(9, a, b, c, d, e, f, g, h, i)
  LOCKSTEP_FIELDS_(10, a, b, c, d, e, f, g, h, i, j)
  LOCKSTEP_FIELDS_(11, a, b, c, d, e, f, g, h, i, j, k)
  LOCKSTEP_FIELDS_(12, a, b, c, d, e, f, g, h, i, j, k, l)
  LOCKSTEP_FIELDS_(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  LOCKSTEP_FIELDS_(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  LOCKSTEP_FIELDS_(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  LOCKSTEP_FIELDS_(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  LOCKSTEP_FIELDS_(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  LOCKSTEP_FIELDS_(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  LOCKSTEP_FIELDS_(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  LOCKSTEP_FIELDS_(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s,
                   t)
#undef LOCKSTEP_FIELDS_
}

struct ListFields {
  template <typename... Fields>
  TypeList<Fields...> operator()(const Fields&... /*fields*/) const {
    return {};
  }
};

template <PlainStruct T>
using FieldsOf = decltype(WithFields(std::declval<const T&>(), ListFields()));

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_FIELDS_H_
