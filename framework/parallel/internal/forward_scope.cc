// How a unit's forward enters autograd's graph.
//
//   pieces ──> FromPieces ──> whole parameters ──> the module ──> ToResults ──>
//                  └────────────────── a token ──────────────────────┘
//
// Backward reaches ToResults first, which gathers the parameters again, and
// FromPieces last, which averages the gradients and reshards. The token is an
// empty tensor that leads backward to FromPieces even on a rank that used none
// of the parameters. On one device autograd runs the newest node that is ready,
// so all ranks reach the units in one order, and two calls of a unit do not
// overlap.

#include <algorithm>
#include <string_view>
#include <utility>

#include "ATen/ATen.h"
#include "absl/crc/crc32c.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "lockstep/parallel/internal/unit.h"
#include "lockstep/parallel/internal/unit_module.h"
#include "torch/csrc/autograd/custom_function.h"
#include "torch/csrc/autograd/engine.h"
#include "torch/csrc/autograd/graph_task.h"

namespace lockstep::internal::inline parallel {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Puts a unit into a state, and makes it idle again in End() or, at the latest,
// in the destructor.
class UnitStateScope {
 public:
  UnitStateScope(std::shared_ptr<Unit> unit, UnitState state,
                 const char* action)
      : unit_(std::move(unit)), ticket_(unit_->Enter(state, action)) {}
  UnitStateScope(const UnitStateScope&) = delete;
  UnitStateScope& operator=(const UnitStateScope&) = delete;
  ~UnitStateScope() { End(); }

  void End() const { unit_->Leave(ticket_); }

 private:
  const std::shared_ptr<Unit> unit_;
  const uint64_t ticket_;
};

// What the two nodes of a forward share.
struct ForwardCall : torch::CustomClassHolder {
  bool FreesItsWhole() const {
    return unit->options().sharding == Sharding::kFull &&
           unit->flat().shard().numel() > 0;
  }

  std::shared_ptr<Unit> unit;
  at::Tensor whole;  // Undefined once the graph has been used up.
  bool trains = false;
  std::weak_ptr<const UnitStateScope> backward;
};
using CallPtr = c10::intrusive_ptr<ForwardCall>;

namespace {

void SaveCall(AutogradContext* context, const CallPtr& call) {
  context->saved_data["call"] = c10::IValue::make_capsule(call);
  context->set_materialize_grads(false);
}

CallPtr SavedCall(AutogradContext* context) {
  return c10::static_intrusive_pointer_cast<ForwardCall>(
      context->saved_data["call"].toCapsule());
}

// The autograd node from the pieces to the whole parameters. Its inputs and its
// outputs both end with the token.
struct FromPieces : torch::autograd::Function<FromPieces> {
  static variable_list forward(AutogradContext* context, at::TensorList pieces,
                               const CallPtr& call) {
    SaveCall(context, call);
    variable_list parts = call->unit->flat().PartsOf(call->whole);
    variable_list frozen;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!pieces[i].requires_grad()) frozen.push_back(parts[i]);
    }
    context->mark_non_differentiable(frozen);
    call->trains = frozen.size() < parts.size();
    parts.push_back(pieces.back().clone());
    return parts;
  }

  static variable_list backward(AutogradContext* context,
                                variable_list gradients) {
    const CallPtr call = SavedCall(context);
    const auto state_scope = call->backward.lock();
    TORCH_CHECK(state_scope, "Sharded: a backward came into ",
                call->unit->Name(),
                " other than through the results of its forward");
    state_scope->End();
    gradients.pop_back();
    if (call->trains) {
      call->unit->CheckOrder("the gradients");
      gradients = call->unit->flat().Average(gradients);
    }
    gradients.resize(gradients.size() + 2);
    return gradients;
  }
};

// The autograd node that passes the module's results on unchanged. Its inputs
// end with the token.
struct ToResults : torch::autograd::Function<ToResults> {
  // This wrapper keeps autograd from taking the whole parameters for inputs of
  // the node, or all their gradients would pass through it.
  struct Parts {
    variable_list tensors;
  };

  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const CallPtr& call, const Parts& parts) {
    SaveCall(context, call);
    context->saved_data["parts"] = parts.tensors;
    variable_list results(inputs.size() - 1);
    // Autograd would forbid changing a result in place if it were an input or a
    // view of one.
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = inputs[i].tensor_data();
    return results;
  }

  static variable_list backward(AutogradContext* context,
                                variable_list gradients) {
    const CallPtr call = SavedCall(context);
    Unit& unit = *call->unit;
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "Sharded: a backward with create_graph cannot pass ",
                unit.Name());
    TORCH_CHECK(call->whole.defined(),
                "Sharded: this is a second backward through one forward of ",
                unit.Name(), ". Give the first retain_graph");
    const auto state_scope = std::make_shared<const UnitStateScope>(
        call->unit, UnitState::kBackward, "backward()");
    call->backward = state_scope;
    // FromPieces will not run if the token needs no gradient, as when grad()
    // asks only for the gradient of an input.
    if (!context->needs_input_grad(gradients.size())) unit.AllowTakeover();
    // This ends the state if the backward throws, or never reaches FromPieces.
    torch::autograd::Engine::get_default_engine().queue_callback(
        [state_scope] { state_scope->End(); });
    const at::Tensor& shard = unit.flat().shard();
    TORCH_CHECK(call->whole.dtype() == shard.dtype() &&
                    call->whole.device() == shard.device(),
                "Sharded: ", unit.Name(),
                " was moved or converted between its forward and its backward");
    if (call->FreesItsWhole()) {
      unit.CheckOrder("the backward");
      RestoreMemory(call->whole);
      unit.FreeOnLeaving(call->whole);
      unit.flat().Gather(shard, call->whole);
    }
    // Other nodes have saved the parameters themselves, and expect them to have
    // the history that they had in the forward.
    unit.flat().PointAt(context->saved_data["parts"].toTensorVector());
    if (!torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.erase("parts");
      call->whole.reset();
    }
    gradients.resize(gradients.size() + 3);
    return gradients;
  }
};

// Detects a forward that writes to a parameter, by its version and a checksum.
// A write through data() leaves the version as it is, and would be lost with
// the gathered copy, which is why the checksum is needed. There is none on a
// GPU, where it would stall the host.
using Fingerprint = std::pair<int64_t, absl::crc32c_t>;

Fingerprint FingerprintOf(const at::Tensor& member, bool gathered) {
  std::string_view bytes;
  if (gathered && member.is_cpu() && member.is_contiguous())
    bytes = BytesOf(member);
  return {member._version(), absl::ComputeCrc32c(bytes)};
}

}  // namespace

struct ForwardScope::State {
  explicit State(const std::shared_ptr<Unit>& unit)
      : state_scope(unit, UnitState::kForward, "forward()") {}

  UnitStateScope state_scope;
  CallPtr call = c10::make_intrusive<ForwardCall>();
  variable_list parts;
  at::Tensor token;  // Undefined unless a backward may come.
  std::vector<Fingerprint> fingerprints;  // One for each member.
};

ForwardScope::ForwardScope(std::shared_ptr<Unit> unit)
    : state_(std::make_unique<State>(unit)) {
  const bool training = at::GradMode::is_enabled();
  unit->PrepareForward(training);
  FlatParameter& flat = unit->flat();
  ForwardCall& call = *state_->call;
  call.whole = unit->GatherForForward();
  call.unit = std::move(unit);
  if (training && !flat.members().empty()) {
    variable_list pieces;
    for (const auto& member : flat.members()) pieces.push_back(member.tensor);
    // The token is on the parameters' device, so that no other thread of
    // autograd runs FromPieces.
    pieces.push_back(
        at::zeros({0}, at::device(flat.shard().device()).dtype(at::kFloat))
            .requires_grad_());
    state_->parts = FromPieces::apply(at::TensorList(pieces), state_->call);
    state_->token = std::move(state_->parts.back());
    state_->parts.pop_back();
  } else {
    state_->parts = flat.PartsOf(call.whole);
  }
  flat.PointAt(state_->parts);
  for (const auto& member : flat.members())
    state_->fingerprints.push_back(
        FingerprintOf(member.tensor, flat.sharded()));
}

ForwardScope::~ForwardScope() = default;

void ForwardScope::Finish(const std::vector<at::Tensor*>& results) {
  ForwardCall& call = *state_->call;
  const FlatParameter& flat = call.unit->flat();
  for (size_t i = 0; i < flat.members().size(); ++i) {
    const at::Tensor& member = flat.members()[i].tensor;
    TORCH_CHECK(
        member.is_alias_of(call.whole) &&
            FingerprintOf(member, flat.sharded()) == state_->fingerprints[i],
        "Sharded: a forward changed \"", call.unit->NameOf(i),
        "\" in place, as an embedding with max_norm does. The ranks' "
        "changes cannot be joined");
  }

  // No result may require a gradient, as when an expert returns zeros on a rank
  // that gave it no row. This rank must still take part in the backward,
  // because its peers will wait for it.
  const bool all_constant = std::ranges::none_of(
      results, [](const at::Tensor* each) { return each->requires_grad(); });
  std::vector<at::Tensor*> differentiable;
  variable_list inputs;
  for (at::Tensor* result : results) {
    // Copy a result that aliases the gathered whole, which will be freed, or
    // another result, as autograd would not know of that alias.
    const auto shares = [&](const at::Tensor& other) {
      return result->has_storage() && other.has_storage() &&
             result->is_alias_of(other);
    };
    if (shares(call.whole) || std::ranges::any_of(inputs, shares))
      *result = result->clone();
    if (all_constant ? !call.trains || !(result->is_floating_point() ||
                                         result->is_complex())
                     : !result->requires_grad())
      continue;
    differentiable.push_back(result);
    inputs.push_back(*result);
  }
  if (inputs.empty() || !state_->token.defined()) return;
  inputs.push_back(state_->token);
  const variable_list outputs = ToResults::apply(
      at::TensorList(inputs), state_->call, ToResults::Parts{state_->parts});
  for (size_t i = 0; i < outputs.size(); ++i) *differentiable[i] = outputs[i];
  if (call.FreesItsWhole()) call.unit->FreeOnLeaving(call.whole);
}

}  // namespace lockstep::internal::inline parallel
