#include "lockstep/parallel/sharded_checkpoint.h"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/parallel/internal/checkpoint_files.h"
#include "lockstep/parallel/internal/collectives.h"
#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/optimizer_options.h"
#include "lockstep/parallel/internal/optimizer_state.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "lockstep/parallel/internal/unit.h"

namespace lockstep {
namespace internal::inline parallel {
namespace {

namespace fs = std::filesystem;
using torch::optim::Optimizer;

// Keys are "model/<name>" and "optimizer/<field>/<the parameter's name>".
constexpr std::string_view kModel = "model/";
constexpr std::string_view kOptimizer = "optimizer/";

// One save or load, which all ranks of the units' group make together. For a
// model without units there is no group, and this process acts alone.
class CheckpointCall {
 public:
  CheckpointCall(const torch::nn::Module& root, std::string action)
      : action_(std::move(action)) {
    RequireIdle(root, action_);
    const std::vector<std::shared_ptr<Unit>> units = UnitsOf(root);
    for (const std::shared_ptr<Unit>& unit : units) {
      TORCH_CHECK(unit->group() == units[0]->group(), action_, ": ",
                  units[0]->Name(), " and ", unit->Name(),
                  " have different groups. Save the parts of the model apart");
      group_ = unit->group();
      if (!unit->flat().members().empty())
        device_ = unit->flat().shard().device();
    }
    RequireSameCall("");
  }

  int rank() const { return group_ ? group_->getRank() : 0; }

  void RequireSameCall(const std::string& detail) const {
    if (group_) RequireSameStep(action_ + detail, device_, group_);
  }

  std::vector<std::string> Gather(const std::string& text) const {
    return group_ ? GatherText(text, device_, group_) : std::vector{text};
  }

  // Runs `work` on every rank. If it throws on any, every rank calls `undo` and
  // throws.
  void RunOnAll(
      const std::function<void()>& work,
      const std::function<void()>& undo = [] {}) const {
    std::string problem;
    try {
      work();
    } catch (const std::exception& error) {
      problem = ": " + MessageWithoutStack(error);
    }
    const std::vector<std::string> all = Gather(problem);
    const auto first = std::ranges::find_if_not(all, &std::string::empty);
    if (first == all.end()) return;
    undo();
    TORCH_CHECK(false, action_,
                group_ ? c10::str(", on rank ", first - all.begin()) : "",
                *first);
  }

 private:
  const std::string action_;
  GroupPtr group_;
  c10::Device device_ = c10::kCPU;
};

struct OptimizedParameter {
  Slot slot;
  size_t group;  // The index of its parameter group in the optimizer.
};

// The parameters that `optimizer` steps, by name.
std::map<std::string, OptimizedParameter> ParametersOf(
    const Optimizer& optimizer, const std::vector<Slot>& slots) {
  std::map<const void*, size_t> groups;
  for (size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    for (const at::Tensor& each : optimizer.param_groups()[i].params())
      groups[each.unsafeGetTensorImpl()] = i;
  }
  std::map<std::string, OptimizedParameter> optimized;
  for (const Slot& slot : slots) {
    if (const auto entry = groups.extract(slot.tensor.unsafeGetTensorImpl()))
      optimized[slot.name] = {slot, entry.mapped()};
  }
  TORCH_CHECK(groups.empty(),
              "the optimizer has a parameter that is not the model's");
  return optimized;
}

// A field of the optimizer's state is sharded as its parameter is, except for
// the step count.
Slot SlotOfField(const Slot& parameter, const std::string& field) {
  return field == kStepField ? Slot{.held = {0, 1}} : parameter;
}

struct StateToSave {
  SavedOptimizer optimizer;
  std::map<std::string, Slot> slots;  // By their key in the checkpoint.
};

// Throws if a parameter outside the units has a gradient or differs between the
// ranks, because only rank 0's copy would be saved. A parameter that has not
// been trained, and is the same everywhere, loses nothing by that.
void RequireNoneTrainedApart(const CheckpointCall& call,
                             const torch::nn::Module& root) {
  const std::vector<Slot> outside = SlotsOutsideUnits(root);
  std::string hashes;
  for (const Slot& slot : outside) {
    const at::Tensor copy = GatherSlot({}, slot.tensor);
    absl::StrAppend(&hashes, std::hash<std::string_view>()(BytesOf(copy)), " ");
  }
  const std::vector<std::string> first =
      absl::StrSplit(call.Gather(hashes)[0], ' ');
  const std::vector<std::string> own = absl::StrSplit(hashes, ' ');
  call.RunOnAll([&] {
    for (size_t i = 0; i < outside.size(); ++i) {
      TORCH_CHECK(!outside[i].tensor.grad().defined() && i < first.size() &&
                      own[i] == first[i],
                  NeverAveragedMessage(outside[i]));
    }
  });
}

StateToSave CollectState(const CheckpointCall& call,
                         const torch::nn::Module& root,
                         const Optimizer* optimizer) {
  RequireNoneTrainedApart(call, root);
  StateToSave state;
  call.RunOnAll([&] {
    const std::vector<Slot> slots = SlotsOf(root);
    for (const Slot& slot : slots)
      state.slots[c10::str(kModel, slot.name)] = slot;
    if (optimizer == nullptr) return;
    state.optimizer.type = ClassOf(*optimizer);
    for (const auto& [name, optimized] : ParametersOf(*optimizer, slots)) {
      const auto& [parameter, group] = optimized;
      state.optimizer.options[name] =
          ValuesOf(optimizer->param_groups()[group].options());
      for (const auto& [field, values] :
           FieldsFor(*optimizer, parameter.tensor)) {
        Slot slot = SlotOfField(parameter, field);
        TORCH_CHECK(
            values.numel() == slot.held.size, "the optimizer's state of \"",
            name,
            "\" is not cut as that is. Make the optimizer after the units");
        slot.tensor = values;
        state.slots[c10::str(kOptimizer, field, "/", name)] = slot;
      }
    }
  });
  std::string keys;
  for (const auto& [key, slot] : state.slots) keys += key + "\n";
  call.RequireSameCall(c10::str(" of ", state.slots.size(),
                                " tensors, whose names hash to ",
                                std::hash<std::string>()(keys)));
  return state;
}

// Everything that a load will write. It is read and checked in full first, so
// that a failed load changes nothing.
struct Staged {
  size_t fingerprint;
  // Each pair is a destination and its source.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  std::vector<
      std::pair<void*, std::unique_ptr<torch::optim::OptimizerParamState>>>
      states;
  // One for each parameter group.
  std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options;
};

void StageOptions(const SavedOptimizer& saved, const std::string& source,
                  const std::map<std::string, OptimizedParameter>& optimized,
                  const Optimizer& optimizer, Staged& staged) {
  for (const auto& group : optimizer.param_groups())
    staged.options.push_back(group.options().clone());
  std::map<size_t, std::string> first_of_group;
  for (const auto& [name, values] : saved.options) {
    const auto found = optimized.find(name);
    if (found == optimized.end()) continue;
    const size_t group = found->second.group;
    const std::string& first =
        first_of_group.emplace(group, name).first->second;
    TORCH_CHECK(values == saved.options.at(first), source,
                " has different optimizer options for \"", first, "\" and \"",
                name,
                "\", which are in one parameter group here. Make the groups as "
                "they were at the save");
    SetValues(values, *staged.options[group]);
  }
}

void StageOptimizer(const CheckpointReader& reader, const std::string& source,
                    const std::vector<Slot>& slots, const Optimizer& optimizer,
                    Staged& staged) {
  const SavedOptimizer& saved = reader.optimizer();
  TORCH_CHECK(saved.type == ClassOf(optimizer), source, " has the state of ",
              saved.type.empty() ? "no optimizer" : saved.type,
              ", and was to be loaded into ", ClassOf(optimizer));
  const std::map<std::string, OptimizedParameter> optimized =
      ParametersOf(optimizer, slots);
  StageOptions(saved, source, optimized, optimizer, staged);
  const auto split =
      [](std::string_view key) -> std::pair<std::string, std::string> {
    return absl::StrSplit(absl::StripPrefix(key, kOptimizer),
                          absl::MaxSplits('/', 1));
  };
  std::map<std::string, Span> wanted;
  for (const auto& [key, shape] : reader.Shapes()) {
    if (!key.starts_with(kOptimizer)) continue;
    const auto [field, name] = split(key);
    TORCH_CHECK(optimized.contains(name), source, " has the state of \"", name,
                "\", which the optimizer lacks");
    wanted[key] = SlotOfField(optimized.at(name).slot, field).held;
  }
  std::map<std::string, StateFields> fields;
  for (const auto& [key, piece] : reader.Read(wanted)) {
    const auto [field, name] = split(key);
    fields[name][field] =
        field == kStepField
            ? piece
            : piece.view(optimized.at(name).slot.tensor.sizes());
  }
  for (const auto& [name, each] : optimized) {
    staged.states.emplace_back(each.slot.tensor.unsafeGetTensorImpl(),
                               MakeState(optimizer, *staged.options[each.group],
                                         each.slot.tensor, fields[name]));
  }
}

Staged StageLoad(const torch::nn::Module& root, const fs::path& path,
                 const Optimizer* optimizer) {
  const CheckpointReader reader(path);
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [key, shape] : reader.Shapes()) {
    if (key.starts_with(kModel)) shapes[key.substr(kModel.size())] = shape;
  }
  const std::vector<Slot> slots = SlotsOf(root);
  RequireFit(path.native(), std::move(shapes), slots);

  Staged staged = {reader.fingerprint()};
  if (optimizer != nullptr)
    StageOptimizer(reader, path.native(), slots, *optimizer, staged);
  std::map<std::string, Span> wanted;
  for (const Slot& slot : slots)
    wanted[c10::str(kModel, slot.name)] = slot.held;
  const TensorsByKey pieces = reader.Read(wanted);
  for (const Slot& slot : slots) {
    staged.copies.emplace_back(slot.tensor,
                               pieces.at(c10::str(kModel, slot.name))
                                   .view(slot.tensor.sizes())
                                   .to(slot.tensor.scalar_type()));
  }
  return staged;
}

}  // namespace
}  // namespace internal::inline parallel

void SaveFullCheckpoint(const torch::nn::Module& root,
                        const std::filesystem::path& file,
                        const torch::optim::Optimizer* optimizer) {
  const internal::CheckpointCall call(root, "SaveFullCheckpoint");
  const internal::StateToSave state = CollectState(call, root, optimizer);
  internal::TensorsByKey tensors;
  for (const auto& [key, slot] : state.slots) {
    const at::Tensor whole = GatherSlot(slot, slot.tensor);
    if (call.rank() == 0) tensors[key] = whole;
  }
  call.RunOnAll([&] {
    if (call.rank() == 0)
      internal::WriteFullFile(file, state.optimizer, tensors);
  });
}

void SaveShardedCheckpoint(const torch::nn::Module& root,
                           const std::filesystem::path& folder,
                           const torch::optim::Optimizer* optimizer) {
  const internal::CheckpointCall call(root, "SaveShardedCheckpoint");
  const internal::StateToSave state = CollectState(call, root, optimizer);
  // Two saves at once would remove each other's shards.
  internal::Fd lock;
  call.RunOnAll([&] {
    if (call.rank() == 0) lock = internal::LockFolder(folder);
  });
  const std::string id = call.Gather(internal::NewSaveId())[0];
  const std::filesystem::path own =
      folder / internal::ShardFileName(id, call.rank());
  internal::Catalogue catalogue;
  const auto write_own = [&] {
    internal::TensorsByKey pieces;
    for (const auto& [key, slot] : state.slots) {
      if (!slot.sharded_by && call.rank() != 0) continue;
      catalogue[key] = {slot.shape, slot.held};
      // A view would be saved with all of its unit's memory.
      pieces[key] = internal::GatherSlot({}, slot.tensor);
    }
    internal::WriteShardFile(own, pieces);
  };
  // If a collective breaks, the index may yet be in place: keep the file then.
  const auto or_remove_own = [&](const std::function<void()>& work) {
    call.RunOnAll(work, [&] {
      std::error_code ignored;
      std::filesystem::remove(own, ignored);
    });
  };
  or_remove_own(write_own);
  const std::vector<std::string> catalogues =
      call.Gather(EncodeCatalogue(catalogue));
  or_remove_own([&] {
    if (call.rank() != 0) return;
    std::map<std::string, internal::Catalogue> files;
    for (int rank = 0; rank < std::ssize(catalogues); ++rank) {
      files[internal::ShardFileName(id, rank)] =
          internal::DecodeCatalogue(catalogues[rank]);
    }
    WriteIndex(folder, state.optimizer, files);
  });
}

void LoadCheckpoint(torch::nn::Module& root, const std::filesystem::path& path,
                    torch::optim::Optimizer* optimizer) {
  const internal::CheckpointCall call(root, "LoadCheckpoint");
  const internal::NoAutogradScope no_autograd;
  internal::Staged staged;
  call.RunOnAll([&] { staged = internal::StageLoad(root, path, optimizer); });
  const std::vector<std::string> read =
      call.Gather(std::to_string(staged.fingerprint));
  const auto other = std::ranges::find_if(
      read, [&](const std::string& each) { return each != read[0]; });
  TORCH_CHECK(other == read.end(), "LoadCheckpoint: ranks 0 and ",
              other - read.begin(), " have read different checkpoints. Is ",
              path.native(), " one place for all?");
  for (const auto& [to, from] : staged.copies) to.copy_(from);
  for (auto& [parameter, state] : staged.states) {
    optimizer->state().erase(parameter);
    if (state) optimizer->state()[parameter] = std::move(state);
  }
  // The options are changed in place, as the program may hold a reference to
  // them.
  for (size_t i = 0; i < staged.options.size(); ++i) {
    internal::SetValues(internal::ValuesOf(*staged.options[i]),
                        optimizer->param_groups()[i].options());
  }
}

}  // namespace lockstep
