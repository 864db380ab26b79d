#include "lockstep/groups/internal/operator_effects.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"

namespace lockstep::internal::inline groups {
namespace {

// These touch no element, although their schemas say or suggest so.
constexpr std::string_view kTouchNothing[] = {
    "_assert_tensor_metadata",
    "_coalesced_",
    "_dimI",
    "_dimV",
    "_has_same_storage_numel",
    "_new_zeros_with_same_feature_meta",
    "_nnz",
    "_resize_output_",
    "_unsafe_view",
    "dense_dim",
    "is_coalesced",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "lift",
    "q_scale",
    "q_zero_point",
    "qscheme",
    "record_stream",
    "sparse_dim",
    "unsafe_split",
    "unsafe_split_with_sizes",
};

constexpr std::string_view kPickElements[] = {
    // These read.
    "_embedding_bag", "_embedding_bag_forward_only", "_unsafe_index",
    "diagonal_copy", "embedding", "gather", "index", "index_select",
    "masked_select", "narrow_copy", "select_copy", "slice_copy", "take",
    // These write.
    "_index_put_impl_", "embedding_renorm_", "index_add_", "index_copy_",
    "index_fill_", "index_put_", "index_reduce_", "masked_fill_",
    "masked_scatter_", "put_", "scatter_", "scatter_add_", "scatter_reduce_",
    "tril_", "triu_"};

// These return views, but of the parts of a sparse tensor that a backend
// replaces, so they count as reads.
constexpr std::string_view kReadSparse[] = {"_indices", "_values", "indices",
                                            "values"};

// Composite operators read the arguments of these names through raw pointers.
constexpr std::string_view kReadByComposites[] = {
    "batch_sizes", "input_lengths", "target_lengths",
    "tensor_indices_or_sections"};

bool IsAmong(std::string_view name, absl::Span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

Effect EffectBySchema(const c10::Argument& argument) {
  if (!absl::StrContains(argument.type()->str(), "Tensor"))
    return Effect::kNone;
  const c10::AliasInfo* const alias = argument.alias_info();
  if (alias == nullptr) return Effect::kRead;
  // Where an operator such as to() cannot return a view, it calls copy_().
  return alias->isWrite() ? Effect::kWrite : Effect::kNone;
}

}  // namespace

OperatorEffects EffectsOf(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  const bool aten = absl::ConsumePrefix(&name, "aten::");
  if (op.hasTag(at::Tag::inplace_view) || IsAmong(name, kTouchNothing))
    return {};
  if (aten && IsAmong(name, kReadSparse)) return {.arguments = {Effect::kRead}};
  const bool composite =
      aten &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  const bool takes_shapes =
      aten && (name.ends_with("_like") || name.starts_with("new_"));

  OperatorEffects effects{.picks_elements = IsAmong(name, kPickElements),
                          .calls_others = composite};
  bool any = false;
  for (const c10::Argument& argument : op.schema().arguments()) {
    Effect effect = EffectBySchema(argument);
    if ((composite && !IsAmong(argument.name(), kReadByComposites)) ||
        (takes_shapes && effect == Effect::kRead &&
         argument.name() == "self")) {
      effect = Effect::kNone;
    }
    effects.arguments.push_back(effect);
    any = any || effect != Effect::kNone;
  }
  return any ? effects : OperatorEffects();
}

}  // namespace lockstep::internal::inline groups
