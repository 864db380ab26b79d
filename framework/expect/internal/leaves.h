// Flattens a value into leaves, each a tensor or a line of text, which ranks
// can compare exactly. GoogleTest's printing would not do, because it rounds
// numbers and truncates containers.

#ifndef LOCKSTEP_EXPECT_INTERNAL_LEAVES_H_
#define LOCKSTEP_EXPECT_INTERNAL_LEAVES_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/time/time.h"
#include "lockstep/expect/internal/tensor_text.h"
#include "lockstep/internal/base/fields.h"
#include "lockstep/internal/base/traits.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep::internal::inline expect {

struct Leaf {
  enum Role {
    kValue,
    kSize,  // The number of elements of a container.
    // These two mark a place where tensors were expected and there are none: an
    // undefined tensor, a null module, or the size of an empty list of either.
    kAbsent,
    kAbsentInList,
    kShard,  // A parameter of which this rank has only a piece.
  };

  // The suffix of the value's name that leads here: "[2]", ".hidden.weight".
  std::string path;
  at::Tensor tensor;  // If it is defined, `text` is empty.
  std::string text;   // One line.
  Role role = kValue;
};
using Leaves = std::vector<Leaf>;

std::string Quoted(std::string_view text);
std::string BytesText(const void* bytes, size_t size);
void AddModule(const torch::nn::Module& module, const std::string& path,
               Leaves& leaves);
void AddArray(const void* data, size_t size, at::ScalarType dtype,
              const std::string& path, Leaves& leaves);

// Returns a flat, contiguous copy on the CPU, with lazy conjugation and
// negation applied. The copy is made by operators, so the checker sees the
// read. It would not see BytesOf() on the original.
at::Tensor PlainElements(const at::Tensor& tensor);

// Whether the value should hold tensors, but a comparison would see none.
bool LacksItsTensors(const Leaves& leaves);

// Returns the type and a digest of the leaf's tensor, or else its text.
std::string Summary(const Leaf& leaf);
// Returns a line for each leaf: its path, a tab and its summary.
std::string Summary(const Leaves& leaves);

template <typename T>
void AddLeaves(const T& value, const std::string& path, Leaves& leaves);

// Whether a `T` is meant to hold tensors: it is a tensor or a module, or a
// pointer, container or named pair of those.
template <typename T>
constexpr bool HoldsTensors() {
  if constexpr (std::is_same_v<T, at::Tensor> ||
                (std::is_class_v<T> &&
                 std::is_convertible_v<T*, const torch::nn::Module*>)) {
    return true;
  } else if constexpr (requires(const T& pointer) { *pointer; }) {
    return HoldsTensors<std::remove_cvref_t<decltype(*std::declval<T>())>>();
  } else if constexpr (std::ranges::range<const T> &&
                       !std::is_same_v<T, std::filesystem::path>) {
    return HoldsTensors<std::ranges::range_value_t<const T>>();
  } else if constexpr (requires { typename T::second_type; }) {
    return HoldsTensors<typename T::second_type>();
  } else if constexpr (requires(const T& item) { item.pair(); }) {
    return HoldsTensors<
        std::remove_cvref_t<decltype(std::declval<T>().pair())>>();
  } else {
    return false;
  }
}

template <typename T>
void AddElements(const T& range, const std::string& path, Leaves& leaves) {
  std::vector<Leaves> elements;
  bool named = true;
  for (const auto& element : range) {
    Leaves& own = elements.emplace_back();
    if constexpr (requires {
                    Quoted(element.key());
                    element.value();
                  }) {
      AddLeaves(element.value(), "[" + Quoted(element.key()) + "]", own);
    } else if constexpr (requires {
                           typename T::mapped_type;
                           Quoted(element.first);
                         }) {
      AddLeaves(element.second, "[" + Quoted(element.first) + "]", own);
    } else {
      AddLeaves(element, "", own);
      named = false;
    }
  }
  // Equal hash containers may list their elements in different orders.
  if constexpr (requires { typename T::hasher; }) {
    std::ranges::sort(elements, {},
                      [](const Leaves& each) { return Summary(each); });
  }
  leaves.push_back({.path = path + ".size()",
                    .text = std::to_string(elements.size()),
                    .role = elements.empty() && HoldsTensors<T>()
                                ? Leaf::kAbsent
                                : Leaf::kSize});
  for (size_t i = 0; i < elements.size(); ++i) {
    for (Leaf& leaf : elements[i]) {
      leaf.path.insert(0, named ? path : path + "[" + std::to_string(i) + "]");
      if (leaf.role == Leaf::kAbsent) leaf.role = Leaf::kAbsentInList;
      leaves.push_back(std::move(leaf));
    }
  }
}

template <typename T>
void AddLeaves(const T& value, const std::string& path, Leaves& leaves) {
  const auto add_text = [&](std::string text) {
    leaves.push_back({path,
                      {},
                      std::move(text),
                      HoldsTensors<T>() ? Leaf::kAbsent : Leaf::kValue});
  };
  const auto add_parts = [&](const auto&... parts) {
    [[maybe_unused]] int index = 0;
    (AddLeaves(parts, path + "<" + std::to_string(index++) + ">", leaves), ...);
  };
  if constexpr (std::is_same_v<T, at::Tensor>) {
    value.defined() ? leaves.push_back({path, value})
                    : add_text("an undefined tensor");
  } else if constexpr (std::is_base_of_v<torch::nn::Module, T>) {
    AddModule(value, path, leaves);
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    add_text(Quoted(value.native()));
  } else if constexpr (std::is_same_v<T, char[sizeof(T)]>) {
    add_text(Quoted({value, sizeof(value)}));
  } else if constexpr (OneOf<T, char*, const char*>) {
    add_text(value == nullptr ? "nothing" : Quoted(value));
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    add_text(Quoted(value));
  } else if constexpr (!std::is_same_v<T, std::unwrap_reference_t<T>>) {
    AddLeaves(value.get(), path, leaves);
  } else if constexpr (OneOf<T, at::Half, at::BFloat16>) {
    AddLeaves(static_cast<float>(value), path, leaves);
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    add_text(absl::FormatDuration(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    add_text(value ? "true" : "false");
  } else if constexpr (std::is_enum_v<T>) {
    add_text(Digits(+static_cast<std::underlying_type_t<T>>(value)));
  } else if constexpr (std::is_arithmetic_v<T>) {
    const bool is_nan = std::is_floating_point_v<T> && std::isnan(+value);
    // The last bytes of a long double are padding.
    constexpr size_t kBytes = std::min<size_t>(sizeof(T), 10);
    add_text(Digits(+value) + (is_nan ? ", " + BytesText(&value, kBytes) : ""));
  } else if constexpr (requires {
                         !value;
                         *value;
                         requires !std::is_array_v<T>;
                       }) {
    static_assert(
        !std::is_pointer_v<T> || std::is_class_v<std::remove_pointer_t<T>>,
        "Lockstep cannot know how many elements lie behind a pointer. Give it "
        "a span.");
    !value ? add_text("nothing") : AddLeaves(*value, path, leaves);
  } else if constexpr (requires {
                         requires std::ranges::contiguous_range<T>;
                         requires OneOf<std::ranges::range_value_t<T>, float,
                                        double, uint8_t, int32_t, int64_t>;
                       }) {
    AddArray(std::ranges::data(value), std::ranges::size(value),
             c10::CppTypeToScalarType<std::ranges::range_value_t<T>>::value,
             path, leaves);
  } else if constexpr (std::ranges::range<const T>) {
    AddElements(value, path, leaves);
  } else if constexpr (TupleLike<T>) {
    std::apply(add_parts, value);
  } else if constexpr (PlainStruct<T>) {
    WithFields(value, add_parts);
  } else {
    // Comparing the raw bytes would be wrong: they may be addresses, which are
    // equal in forked ranks whatever they point to.
    static_assert(sizeof(T) == 0,
                  "Lockstep cannot compare this type across ranks. Give it "
                  "tensors, modules, numbers or strings, "
                  "alone or in containers, tuples or plain structs.");
  }
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_LEAVES_H_
