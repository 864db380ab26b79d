#include "lockstep/groups/internal/request.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/groups/internal/nccl_facts.h"
#include "lockstep/groups/internal/type_text.h"

namespace lockstep::internal::inline groups {
namespace {

using ConstTensors = absl::Span<const at::Tensor>;
using enum Takes;

int64_t Elements(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.numel() : 0;
}

const char* Address(const at::Tensor& tensor) {
  if (!IsDense(tensor) || !tensor.is_cpu() || !tensor.has_storage()) {
    return nullptr;
  }
  const auto* data = static_cast<const char*>(tensor.storage().data());
  return data == nullptr
             ? nullptr
             : data + tensor.storage_offset() * tensor.element_size();
}

std::string Text(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_nested()) return "undefined[]";
  return absl::StrCat(IsDense(tensor) ? "" : "sparse ", TypeText(tensor));
}

std::vector<std::string> Texts(ConstTensors tensors) {
  std::vector<std::string> texts;
  texts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) texts.push_back(Text(tensor));
  return texts;
}

std::string Text(ConstTensors tensors) {
  return tensors.empty() ? "no tensor" : absl::StrJoin(Texts(tensors), ", ");
}

std::string ReduceText(const c10d::ReduceOp& reduce) {
  constexpr std::string_view kNames[] = {"SUM", "AVG",  "PRODUCT",
                                         "MIN", "MAX",  "BAND",
                                         "BOR", "BXOR", "PREMUL_SUM"};
  return std::string(reduce.op_ < std::size(kNames) ? kNames[reduce.op_] : "?");
}

Request Named(std::string op, ConstTensors tensors, std::string options = "") {
  return {.call = {.signature = {.op = std::move(op),
                                 .tensors = Text(tensors),
                                 .options = std::move(options)}}};
}

// The rule for a tensor whose layout ProcessGroupNCCL tests.
LayoutRule Tested(Takes takes) { return {takes, /*after_nccl_test=*/true}; }

void Reads(Request& request, absl::Span<at::Tensor> tensors, LayoutRule layout,
           const char* own_part = nullptr) {
  for (at::Tensor& tensor : tensors) {
    request.uses.push_back({&tensor, false, layout, own_part});
  }
}

void Writes(Request& request, absl::Span<at::Tensor> tensors,
            LayoutRule layout) {
  for (at::Tensor& tensor : tensors) {
    request.uses.push_back({&tensor, true, layout});
  }
}

void WritesLists(Request& request, TensorLists& lists, LayoutRule layout = {}) {
  for (Tensors& list : lists) Writes(request, absl::MakeSpan(list), layout);
}

// Puts the i-th input and the i-th output of a coalesced call into set i.
void SetApart(Request& request) {
  size_t inputs = 0;
  size_t outputs = 0;
  for (Use& use : request.uses) use.set = use.written ? outputs++ : inputs++;
}

// Whether the call has one list whose parts differ in size from `own`, which
// NCCL allows.
bool IsUneven(const Tensors& own, const TensorLists& lists) {
  return own.size() == 1 && lists.size() == 1 &&
         std::ranges::any_of(lists[0], [&](const at::Tensor& part) {
           return Elements(part) != Elements(own[0]);
         });
}

std::string SplitsAsGiven(const at::Tensor& tensor,
                          const std::vector<int64_t>& splits) {
  return absl::StrCat(splits.empty()
                          ? "equal parts"
                          : absl::StrCat("[", absl::StrJoin(splits, ", "), "]"),
                      " of ", Text(tensor));
}

// Describes each part as a flat tensor, because that is how backends treat it.
std::vector<std::string> SplitTexts(const at::Tensor& tensor,
                                    const std::vector<int64_t>& splits,
                                    int64_t members) {
  if (!IsDense(tensor)) return {Text(tensor)};
  const auto text = [&](int64_t elements) {
    return TypeText(tensor.scalar_type(), {elements});
  };
  if (splits.empty()) return {text(tensor.numel() / members)};
  const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  std::vector<std::string> texts;
  texts.reserve(splits.size());
  for (const int64_t split : splits) {
    texts.push_back(text(rows == 0 ? 0 : split * (tensor.numel() / rows)));
  }
  return texts;
}

}  // namespace

LayoutRule Describer::On(Takes gloo, LayoutRule nccl) const {
  if (group_.family == Family::kGloo) return {gloo};
  return IsNccl(group_.family) ? nccl : LayoutRule();
}

bool Describer::NeedsAll(ConstTensors tensors) const {
  return group_.family != Family::kOther &&
         std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
           return Elements(tensor) > 0;
         });
}

bool Describer::IsMember(int64_t member) const {
  return member >= 0 && member < std::ssize(group_.ranks);
}

std::string Describer::RankText(int64_t member) const {
  return IsMember(member)
             ? absl::StrCat("rank ", group_.ranks[member])
             : absl::StrCat("member ", member, " of ", group_.ranks.size());
}

std::string Describer::GroupText() const {
  return absl::StrCat("group \"", group_.name, "\" of size ",
                      group_.ranks.size());
}

std::string Describer::HowToNamePeers(int64_t given) const {
  std::string text =
      absl::StrCat("Peers and roots are numbered within the group, from 0 to ",
                   group_.ranks.size() - 1);
  const auto found = std::ranges::find(group_.ranks, given);
  if (found != group_.ranks.end() && !IsMember(given)) {
    absl::StrAppend(&text, ": rank ", given, " of the world is its member ",
                    found - group_.ranks.begin());
  } else if (given < 0) {
    absl::StrAppend(&text, ". In C++, (rank - 1) % size is -1 for rank 0");
  }
  return text;
}

Request Describer::Rooted(std::string op, ConstTensors tensors,
                          const std::string& words, int64_t root) const {
  Request request = Named(std::move(op), tensors, words + RankText(root));
  if (!IsMember(root)) {
    request.wrong_root =
        absl::StrCat(request.call.signature.op, ": invalid root rank ", root,
                     " in ", GroupText());
    request.how_to_name_peers = HowToNamePeers(root);
  }
  return request;
}

const char* Describer::OwnPart(const Tensors& parts) const {
  return group_.member < std::ssize(parts) ? Address(parts[group_.member])
                                           : nullptr;
}

const char* Describer::OwnPart(const at::Tensor& whole,
                               const at::Tensor& part) const {
  const char* const begin = Address(whole);
  if (begin == nullptr) return nullptr;
  return begin + group_.member * Elements(part) * whole.element_size();
}

Request Describer::Broadcast(Tensors& tensors,
                             const c10d::BroadcastOptions& options) const {
  Request request = Rooted("broadcast", tensors, "from ", options.rootRank);
  Writes(request, absl::MakeSpan(tensors), On(kNoGaps, Tested(kNoGaps)));
  if (options.rootRank == group_.member && options.rootTensor >= 0 &&
      options.rootTensor < std::ssize(tensors)) {
    request.uses[options.rootTensor].written = false;
  }
  return request;
}

Request Describer::AllReduce(std::string op, Tensors& tensors,
                             const c10d::ReduceOp& reduce) const {
  const bool coalesced = op == "allreduce_coalesced";
  Request request = Named(std::move(op), tensors, ReduceText(reduce));
  request.call.needs_peers = NeedsAll(tensors);
  Writes(
      request, absl::MakeSpan(tensors),
      coalesced ? On(kAnyLayout, {kSameOrder}) : On(kNoGaps, Tested(kNoGaps)));
  if (coalesced) SetApart(request);
  return request;
}

Request Describer::Reduce(Tensors& tensors,
                          const c10d::ReduceOptions& options) const {
  Request request =
      Rooted("reduce", tensors, ReduceText(options.reduceOp) + " to ",
             options.rootRank);
  request.call.needs_peers =
      options.rootRank == group_.member && NeedsAll(tensors);
  // Gloo leaves partial results on the other ranks.
  Writes(request, absl::MakeSpan(tensors), On(kNoGaps, Tested(kNoGaps)));
  return request;
}

Request Describer::AllGather(TensorLists& outputs, Tensors& inputs) const {
  Request request = Named("allgather", inputs);
  request.call.needs_peers = NeedsAll(inputs);
  Signature& signature = request.call.signature;
  signature.gives = signature.takes = {signature.tensors};
  // NCCL copies even parts properly, and moves uneven ones as raw memory.
  const bool uneven = IsUneven(inputs, outputs);
  const Takes on_nccl = uneven ? kContiguous : kAnyLayout;
  if (uneven) {
    signature.tensors.clear();
    signature.takes = Texts(outputs[0]);
  }
  Reads(request, absl::MakeSpan(inputs), On(kAnyLayout, Tested(on_nccl)),
        outputs.empty() ? nullptr : OwnPart(outputs[0]));
  WritesLists(request, outputs, On(kAnyLayout, {on_nccl}));
  return request;
}

Request Describer::AllGatherCoalesced(TensorLists& outputs,
                                      Tensors& inputs) const {
  Request request = Named("allgather_coalesced", inputs);
  request.call.needs_peers = NeedsAll(inputs);
  // `outputs` has one list for each rank.
  const bool has_own = group_.member < std::ssize(outputs) &&
                       outputs[group_.member].size() == inputs.size();
  for (size_t i = 0; i < inputs.size(); ++i) {
    Reads(request, {&inputs[i], 1}, {},
          has_own ? Address(outputs[group_.member][i]) : nullptr);
  }
  WritesLists(request, outputs);
  return request;
}

Request Describer::AllGatherFlat(std::string op, absl::Span<at::Tensor> outputs,
                                 absl::Span<at::Tensor> inputs) const {
  const LayoutRule layout = On(
      kAnyLayout, {kWholeRows, /*after_nccl_test=*/op == "all_gather_single"});
  Request request = Named(std::move(op), inputs);
  request.call.needs_peers = NeedsAll(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    Reads(request, {&inputs[i], 1}, layout,
          i < outputs.size() ? OwnPart(outputs[i], inputs[i]) : nullptr);
  }
  Writes(request, outputs, layout);
  SetApart(request);
  return request;
}

Request Describer::Gather(TensorLists& outputs, Tensors& inputs,
                          int64_t root) const {
  Request request = Rooted("gather", inputs, "to ", root);
  request.call.needs_peers = root == group_.member && NeedsAll(inputs);
  Reads(request, absl::MakeSpan(inputs), On(kAnyLayout, Tested(kNoGaps)),
        outputs.empty() ? nullptr : OwnPart(outputs[0]));
  WritesLists(request, outputs, On(kAnyLayout, {kNoGaps}));
  return request;
}

Request Describer::GatherFlat(at::Tensor& output, at::Tensor& input,
                              int64_t root) const {
  Request request = Rooted("gather_single", {input}, "to ", root);
  const LayoutRule layout = On(kAnyLayout, Tested(kWholeRows));
  Reads(request, {&input, 1}, layout, OwnPart(output, input));
  if (root == group_.member) Writes(request, {&output, 1}, layout);
  return request;
}

Request Describer::Scatter(Tensors& outputs, TensorLists& inputs,
                           int64_t root) const {
  Request request = Rooted("scatter", outputs, "from ", root);
  for (Tensors& list : inputs) {
    Reads(request, absl::MakeSpan(list), On(kNoGaps, {kNoGaps}), OwnPart(list));
  }
  Writes(request, absl::MakeSpan(outputs), On(kNoGaps, {kNoGaps}));
  return request;
}

Request Describer::ReduceScatter(Tensors& outputs, TensorLists& inputs,
                                 const c10d::ReduceOp& reduce) const {
  Request request = Named("reduce_scatter", outputs, ReduceText(reduce));
  request.call.needs_peers = NeedsAll(outputs);
  Signature& signature = request.call.signature;
  signature.gives = signature.takes = {signature.tensors};
  const bool uneven = IsUneven(outputs, inputs);
  if (uneven) {
    signature.tensors.clear();
    signature.gives = Texts(inputs[0]);
  }
  for (Tensors& list : inputs) {
    Reads(request, absl::MakeSpan(list),
          On(kSameOrder, {uneven ? kContiguous : kAnyLayout}), OwnPart(list));
  }
  Writes(request, absl::MakeSpan(outputs), On(kNoGaps, Tested(kContiguous)));
  return request;
}

Request Describer::ReduceScatterFlat(std::string op,
                                     absl::Span<at::Tensor> outputs,
                                     absl::Span<at::Tensor> inputs,
                                     const c10d::ReduceOp& reduce) const {
  Request request = Named(std::move(op), inputs, ReduceText(reduce));
  request.call.needs_peers = NeedsAll(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    Reads(request, {&inputs[i], 1}, On(kSameOrder, {kWholeRows}),
          i < outputs.size() ? OwnPart(inputs[i], outputs[i]) : nullptr);
  }
  Writes(request, outputs, On(kAnyLayout, {kWholeRows}));
  SetApart(request);
  return request;
}

Request Describer::AllToAll(Tensors& outputs, Tensors& inputs) const {
  Request request{.call = {.signature = {.op = "alltoall",
                                         .gives = Texts(inputs),
                                         .takes = Texts(outputs)}}};
  const LayoutRule layout = On(kAnyLayout, Tested(kNoGaps));
  Reads(request, absl::MakeSpan(inputs), layout, OwnPart(outputs));
  Writes(request, absl::MakeSpan(outputs), layout);
  return request;
}

Request Describer::AllToAllFlat(
    at::Tensor& output, at::Tensor& input,
    const std::vector<int64_t>& output_splits,
    const std::vector<int64_t>& input_splits) const {
  const int64_t members = std::ssize(group_.ranks);
  Request request = Named("all_to_all_single", {input});
  Signature& signature = request.call.signature;
  if (!output_splits.empty() || !input_splits.empty() ||
      Elements(output) != Elements(input)) {
    signature.tensors.clear();
  }
  signature.input_splits = SplitsAsGiven(input, input_splits);
  signature.output_splits = SplitsAsGiven(output, output_splits);
  signature.gives = SplitTexts(input, input_splits, members);
  signature.takes = SplitTexts(output, output_splits, members);
  Reads(request, {&input, 1}, On(kAnyLayout, Tested(kWholeRows)));
  // Gloo itself rejects an input that is not contiguous.
  Writes(request, {&output, 1},
         On(IsDense(input) && input.is_contiguous() ? kContiguous : kAnyLayout,
            Tested(kWholeRows)));
  return request;
}

Request Describer::Transfer(std::string op, Tensors& tensors, int peer,
                            int tag) const {
  const bool sends = op == "send";
  const bool any = op == "recvAnysource";
  Request request = Named(std::move(op), tensors);
  Call& call = request.call;
  call.side = sends ? Side::kSend : Side::kReceive;
  call.peer = IsMember(peer) && !any ? group_.ranks[peer] : kAnyRank;
  if (tensors.size() == 1 && IsDense(tensors[0])) {
    call.signature.flat =
        TypeText(tensors[0].scalar_type(), {tensors[0].numel()});
  }
  // Gloo has no connection from a rank to itself.
  const bool itself = peer == group_.member && group_.family == Family::kGloo;
  if (!any && (itself || !IsMember(peer))) {
    request.wrong_peer = absl::StrCat(
        sends ? "sent to peer " : "asked to receive from peer ", peer,
        itself ? ", which is itself, in " : ", which is not in ", GroupText());
    request.how_to_name_peers = HowToNamePeers(peer);
  }
  const bool is_one_dense = tensors.size() == 1 && IsDense(tensors[0]);
  if (IsNccl(group_.family)) {
    call.signature.ignored_tag = tag;
    call.needs_peers = !sends;
    request.likely_refused = any || !is_one_dense ||
                             !tensors[0].is_non_overlapping_and_dense() ||
                             !NcclTakesDtype(tensors[0].scalar_type());
  } else {
    call.tag = tag;
    call.needs_peers = group_.family == Family::kGloo;
    request.likely_refused =
        group_.family == Family::kGloo &&
        (tag < 0 || !is_one_dense || !tensors[0].is_contiguous());
  }
  call.stream = 0;

  // Gloo itself rejects tensors that are not contiguous, and NCCL those with
  // gaps.
  const LayoutRule layout = On(kAnyLayout, {kSameOrder});
  if (sends) {
    Reads(request, absl::MakeSpan(tensors), layout);
  } else {
    Writes(request, absl::MakeSpan(tensors), layout);
  }
  return request;
}

Request Describer::Barrier(std::string op) const {
  return {.call = {.signature = {.op = std::move(op)},
                   .needs_peers = group_.family != Family::kOther}};
}

}  // namespace lockstep::internal::inline groups
