#include "lockstep/parallel/tie_weights.h"

#include <algorithm>
#include <string>
#include <utility>

#include "lockstep/parallel/internal/ownership.h"

namespace lockstep {
namespace {

// Module has no public way to unregister a parameter.
struct RegisteredParameters : torch::nn::Module {
  static auto& Of(Module& module) {
    return module.*&RegisteredParameters::parameters_;
  }
};

std::string NameOf(const torch::nn::Module& root, const at::Tensor& tensor,
                   const char* role) {
  for (const auto& item : root.named_parameters()) {
    if (item.value().is_same(tensor)) return item.key();
  }
  TORCH_CHECK(false, "TieWeights: the ", role, " is no parameter of ",
              root.name(), ". Register both layers first");
}

}  // namespace

void TieWeights(torch::nn::Module& root, at::Tensor& member,
                const at::Tensor& source) {
  const std::string member_name = NameOf(root, member, "member");
  const std::string source_name = NameOf(root, source, "source");
  if (member.is_same(source)) return;
  TORCH_CHECK(
      !internal::OwnerOf(member).unit && !internal::OwnerOf(source).unit,
      "TieWeights: \"", member_name, "\" or \"", source_name,
      "\" is in a sharded unit. Tie them first, then wrap a module that holds "
      "both");
  TORCH_CHECK(
      member.sizes() == source.sizes() && member.dtype() == source.dtype() &&
          member.device() == source.device(),
      "TieWeights: \"", member_name, "\" is ", member.toString(),
      member.sizes(), " on ", member.device(), ", but \"", source_name,
      "\" is ", source.toString(), source.sizes(), " on ", source.device());
  const auto registrations = std::ranges::count_if(
      root.parameters(),
      [&](const at::Tensor& each) { return each.is_same(member); });
  TORCH_CHECK(
      std::cmp_less_equal(member.use_count(), registrations + 1),
      "TieWeights: an earlier tie, an optimizer or another handle has \"",
      member_name,
      "\", and would keep the old weight. Tie each member once, to a source "
      "that is never tied itself, before anything else uses it");
  root.apply(
      torch::nn::Module::ModuleApplyFunction([&](torch::nn::Module& module) {
        for (const auto& item : module.named_parameters(/*recurse=*/false)) {
          if (!item.value().is_same(member)) continue;
          RegisteredParameters::Of(module).erase(item.key());
          internal::NoteTie(
              {source, source_name, member_name, &module, item.key()},
              module.weak_from_this());
        }
      }));
  member = source;
}

}  // namespace lockstep
