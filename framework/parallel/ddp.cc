#include "lockstep/parallel/ddp.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <string>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "lockstep/parallel/internal/ownership.h"
#include "lockstep/parallel/internal/replicas.h"
#include "torch/csrc/autograd/engine.h"
#include "torch/csrc/distributed/c10d/reducer.hpp"
#include "torch/nn/modules/embedding.h"

namespace lockstep::internal::inline parallel {
namespace {

constexpr size_t kMaxNamesShown = 10;

// Later releases of LibTorch take one more argument.
template <typename... Arguments>
std::unique_ptr<c10d::Reducer> NewReducer(const Arguments&... arguments) {
  if constexpr (std::is_constructible_v<c10d::Reducer, Arguments...>) {
    return std::make_unique<c10d::Reducer>(arguments...);
  } else {
    return std::make_unique<c10d::Reducer>(
        arguments...,
        /*bucket_bytes_cap_list=*/std::vector<int64_t>());
  }
}

std::set<const void*> WithSparseGradients(torch::nn::Module& root) {
  std::set<const void*> weights;
  const auto note = [&](const auto* layer) {
    if (layer != nullptr && layer->options.sparse()) {
      weights.insert(layer->weight.unsafeGetTensorImpl());
    }
  };
  root.apply(
      torch::nn::Module::ModuleApplyFunction([&](torch::nn::Module& module) {
        note(module.as<torch::nn::Embedding>());
        note(module.as<torch::nn::EmbeddingBag>());
      }));
  return weights;
}

bool IsOnNccl(const GroupPtr& group, c10::Device device) {
  return group->getBackend(device.type())->getBackendName().starts_with("nccl");
}

const void* AccumulatorOf(const at::Tensor& parameter) {
  return torch::autograd::impl::try_get_grad_accumulator(parameter).get();
}

void AtEndOfBackward(std::function<void()> action) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      std::move(action));
}

}  // namespace

struct DdpCore::State : std::enable_shared_from_this<State> {
  struct Trained {
    std::string name;
    at::Tensor tensor;
    unsigned hook = 0;
    // The autograd node that accumulates this parameter's gradient. The Reducer
    // learns of gradients only through this node, and keeps it alive.
    const void* accumulator = nullptr;
  };

  ~State() {
    for (const Trained& each : trained) each.tensor.remove_hook(each.hook);
  }

  void MakeReducer();
  void RequireUnchanged() const;
  void RequireReduced() const;
  void OnOutputReached();

  std::shared_ptr<torch::nn::Module> module;
  GroupPtr group;
  DdpOptions options;
  std::vector<Trained> trained;
  // For each of `trained`, whether it has had a gradient since the last
  // forward.
  std::vector<std::atomic<bool>> reached;
  std::vector<std::pair<std::string, at::Tensor>> frozen;
  std::shared_ptr<c10d::Reducer> reducer;
  // Whether the Reducer will average the next backward.
  std::atomic<bool> prepared = false;
  bool sync = true;
  bool step_begins = true;
};

void DdpCore::State::MakeReducer() {
  const std::set<const void*> sparse_weights = WithSparseGradients(*module);
  std::set<const void*> seen;
  std::vector<at::Tensor> tensors;
  std::vector<bool> sparse;
  std::unordered_map<size_t, std::string> names;
  for (const auto& item : module->named_parameters()) {
    const void* identity = item->unsafeGetTensorImpl();
    if (!item->requires_grad()) frozen.push_back(item.pair());
    if (!item->requires_grad() || !seen.insert(identity).second) continue;
    const size_t index = tensors.size();
    names[index] = item.key();
    tensors.push_back(item.value());
    sparse.push_back(sparse_weights.contains(identity));
    TORCH_CHECK(!sparse.back() || !IsOnNccl(group, item->device()),
                "DistributedDataParallel: \"", item.key(),
                "\" gets sparse gradients, which NCCL cannot reduce. Make its "
                "layer with sparse(false)");
    trained.push_back({item.key(), item.value(),
                       item->register_hook([this, index](const at::Tensor&) {
                         reached[index] = true;
                       })});
  }
  TORCH_CHECK(!tensors.empty(), "DistributedDataParallel: ", module->name(),
              " has no parameter that requires a gradient");
  reached = std::vector<std::atomic<bool>>(tensors.size());

  // The first bucket is small, because backward reaches the first parameters
  // last, and all ranks then wait for that bucket.
  const int64_t first_bytes =
      std::min<int64_t>(c10d::kDefaultFirstBucketBytes, options.bucket_bytes);
  auto [buckets, limits] = c10d::compute_bucket_assignment_by_size(
      tensors,
      {static_cast<size_t>(first_bytes),
       static_cast<size_t>(options.bucket_bytes)},
      sparse);
  std::ranges::reverse(buckets);
  reducer = NewReducer(tensors, buckets, group, sparse, options.bucket_bytes,
                       options.find_unused_parameters,
                       /*gradient_as_bucket_view=*/false, names, first_bytes,
                       /*skip_all_reduce_unused_params=*/false,
                       /*use_python_reducer=*/false);
  for (Trained& each : trained) each.accumulator = AccumulatorOf(each.tensor);
}

void DdpCore::State::RequireUnchanged() const {
  const auto require = [](bool holds, const std::string& name,
                          const char* change) {
    TORCH_CHECK(holds, "DistributedDataParallel: \"", name, "\" was ", change,
                " after the module was wrapped, so its gradient would not be "
                "averaged. Do that first, or wrap the module again");
  };
  for (const auto& [name, tensor] : frozen)
    require(!tensor.requires_grad(), name, "unfrozen");
  for (const Trained& each : trained) {
    require(AccumulatorOf(each.tensor) == each.accumulator, each.name,
            "replaced, as by torch::load() or to(),");
  }
}

// Throws if a backward has left gradients unreduced. The Reducer itself would
// say nothing before the next forward, when the optimizer has already used the
// rank's own gradients.
void DdpCore::State::RequireReduced() const {
  try {
    reducer->check_finalized();
  } catch (const c10::Error&) {
    std::vector<std::string> missed;
    for (size_t i = 0; i < trained.size() && missed.size() <= kMaxNamesShown;
         ++i) {
      if (reached[i]) continue;
      missed.push_back(missed.size() < kMaxNamesShown
                           ? '"' + trained[i].name + '"'
                           : "and more");
    }
    TORCH_CHECK(false,
                "DistributedDataParallel: gradients were not averaged, because "
                "on rank ",
                group->getRank(), " backward did not reach ",
                absl::StrJoin(missed, ", "), ". ",
                options.find_unused_parameters
                    ? "The loss must use every output of the forward"
                    : "Set DdpOptions::find_unused_parameters, or freeze what "
                      "is not used");
  }
}

void DdpCore::State::OnOutputReached() {
  // torch::autograd::grad() names the tensors that it wants, and accumulates no
  // gradients.
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  const bool accumulates = wanted == nullptr || wanted->empty();
  TORCH_CHECK(prepared || !accumulates || !sync,
              "DistributedDataParallel: this is a second backward since the "
              "last forward, and its gradients would not be averaged. Add the "
              "losses, and call backward() once");
  // The check is queued from within a callback, so that it runs after the
  // Reducer's own callback.
  AtEndOfBackward([self = shared_from_this(), accumulates] {
    AtEndOfBackward([self, accumulates] {
      self->RequireReduced();
      if (accumulates) self->prepared = false;
    });
  });
}

DdpCore::DdpCore(std::shared_ptr<torch::nn::Module> module, GroupPtr group,
                 const DdpOptions& options)
    : state_(std::make_shared<State>()) {
  TORCH_CHECK(
      module && group,
      "DistributedDataParallel needs a module and a group, and one is null");
  for (const auto& item : module->named_parameters()) {
    TORCH_CHECK(
        !OwnerOf(item.value()).unit, "DistributedDataParallel: \"", item.key(),
        "\" is in a sharded unit. For the rest of the model, wrap it in a "
        "unit with Sharding::kNone");
  }
  RequireSameStructure(
      *module,
      c10::str("{bucket_bytes ", options.bucket_bytes,
               ", find_unused_parameters ", options.find_unused_parameters,
               ", broadcast_buffers ", options.broadcast_buffers, "}"),
      group);
  TORCH_CHECK(options.bucket_bytes > 0,
              "DdpOptions::bucket_bytes must be positive");
  state_->module = std::move(module);
  state_->group = std::move(group);
  state_->options = options;
  TakeFromFirstRank(state_->module->parameters(), state_->group);
  SyncBuffers();
  state_->MakeReducer();
}

void DdpCore::BeforeForward() {
  if (!c10::GradMode::is_enabled()) return;
  State& state = *state_;
  state.RequireReduced();
  state.RequireUnchanged();
  if (state.sync) state.reducer->prepare_for_forward();
  // This acts only once. It orders the buckets as the first backward produced
  // the gradients.
  state.reducer->rebuild_buckets();
  if (state.options.broadcast_buffers && state.step_begins) SyncBuffers();
}

void DdpCore::AfterForward(const std::vector<at::Tensor>& outputs) {
  if (!c10::GradMode::is_enabled()) return;
  State& state = *state_;
  state.step_begins = state.sync;
  if (!state.sync) return;
  for (std::atomic<bool>& flag : state.reached) flag = false;
  state.reducer->prepare_for_backward(state.options.find_unused_parameters
                                          ? outputs
                                          : std::vector<at::Tensor>());
  state.prepared = true;
  for (const at::Tensor& output : outputs) {
    if (output.is_leaf()) continue;
    output.register_hook([weak = std::weak_ptr(state_)](const at::Tensor&) {
      if (const auto alive = weak.lock()) alive->OnOutputReached();
    });
  }
}

void DdpCore::SyncBuffers() {
  TakeFromFirstRank(state_->module->buffers(), state_->group);
}

bool DdpCore::SetSync(bool sync) { return std::exchange(state_->sync, sync); }

}  // namespace lockstep::internal::inline parallel
