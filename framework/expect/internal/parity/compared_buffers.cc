#include "lockstep/expect/internal/parity/compared_buffers.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/parity/rounding.h"

namespace lockstep::internal::inline expect {
namespace {

bool IsNamed(const Slot& buffer, const std::string& name) {
  return buffer.name == name || buffer.name.ends_with("." + name);
}

at::Tensor RowOf(const Slot& slot) { return Widen(PlainElements(slot.tensor)); }

at::Tensor AreIdentical(const at::Tensor& a, const at::Tensor& b) {
  return a.eq(b) | (a.isnan() & b.isnan());
}

bool Fits(const RankPart& part, const at::Tensor& whole) {
  if (!part.positions.defined()) return part.values.numel() == whole.numel();
  return part.positions.numel() == part.values.numel() &&
         part.positions.lt(whole.numel()).all().item<bool>();
}

// Returns why `part` cannot be compared with the reference's `whole`. If it
// can, zeroes its elements wherever `whole` is not finite.
std::optional<std::string> AlignOne(RankPart& part, const at::Tensor& whole) {
  if (!Fits(part, whole)) {
    return absl::StrCat("has ", part.values.numel(),
                        " elements, and that of one process has ",
                        whole.numel());
  }
  const at::Tensor expected = part.Select(whole);
  const at::Tensor finite = expected.isfinite();
  if (!(finite | AreIdentical(part.values, expected)).all().item<bool>())
    return "differs where that of one process is infinite or NaN";
  part.values = part.values.where(finite, 0);
  return std::nullopt;
}

}  // namespace

std::optional<Finding> FindUnknownBuffer(
    const std::vector<Slot>& buffers, const std::vector<std::string>& ignored) {
  for (const std::string& name : ignored) {
    if (std::ranges::any_of(
            buffers, [&](const Slot& each) { return IsNamed(each, name); }))
      continue;
    return Finding{
        Kind::kError,
        absl::StrCat("ParityOptions::ignored_buffers names ", Quoted(name),
                     ", which is no buffer of the model"),
        buffers.empty()
            ? "It has none."
            : "It has " + absl::StrJoin(buffers, ", ",
                                        [](std::string* out, const Slot& each) {
                                          out->append(Quoted(each.name));
                                        })};
  }
  return std::nullopt;
}

ComparedBuffers::ComparedBuffers(std::vector<Slot> buffers,
                                 const std::vector<std::string>& ignored)
    : slots_(std::move(buffers)) {
  for (const std::string& name : ignored)
    std::erase_if(slots_,
                  [&](const Slot& each) { return IsNamed(each, name); });
}

void ComparedBuffers::NoteStart() {
  at_start_.resize(slots_.size());
  std::ranges::transform(slots_, at_start_.begin(), RowOf);
}

std::vector<at::Tensor> ComparedBuffers::Rows() const {
  std::vector<at::Tensor> rows(slots_.size());
  std::ranges::transform(slots_, rows.begin(), [](const Slot& slot) {
    const at::Tensor row = RowOf(slot);
    return row.where(row.isfinite(), 0);
  });
  return rows;
}

Divergences ComparedBuffers::Align(PartsByName& theirs) {
  Divergences divergences;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    slot.shape = slot.tensor.sizes().vec();
    const at::Tensor whole = RowOf(slot);
    const std::string what = absl::StrCat(kTheBuffer, Quoted(slot.name));
    std::vector<RankPart>& parts = theirs[slot.name];
    // A scheme need not keep a constant as a buffer.
    if (parts.empty() &&
        (whole.numel() != at_start_[i].numel() ||
         !AreIdentical(whole, at_start_[i]).all().item<bool>())) {
      divergences.push_back(
          {what, {.predicate = "changes in one process, and no rank has it"}});
    }

    Divergence divergence;
    std::vector<RankPart> aligned;
    for (RankPart& part : parts) {
      if (std::optional<std::string> predicate = AlignOne(part, whole)) {
        divergence.ranks.push_back(part.rank);
        divergence.predicate = *std::move(predicate);
      } else {
        aligned.push_back(part);
      }
    }
    parts = std::move(aligned);
    if (!divergence.ranks.empty()) divergences.emplace_back(what, divergence);
  }
  return divergences;
}

void ComparedBuffers::AdoptValues(const PartsByName& theirs) const {
  for (const Slot& slot : slots_) {
    if (EpsilonOf(slot.tensor.scalar_type()) == 0 ||
        slot.tensor.layout() != at::kStrided)
      continue;
    const at::Tensor own = RowOf(slot);
    const at::Tensor adopted =
        Assemble(theirs.at(slot.name), own).where(own.isfinite(), own);
    // A constant may be an expanded tensor, which cannot be written.
    if (!AreIdentical(adopted, own).all().item<bool>())
      slot.tensor.detach().copy_(adopted.view(slot.shape));
  }
}

}  // namespace lockstep::internal::inline expect
