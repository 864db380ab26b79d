#include "lockstep/expect/internal/parity/shares.h"

#include <mutex>

#include "ATen/ATen.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/harness/rank.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/parallel/internal/ownership.h"

namespace lockstep {
namespace internal::inline expect {
namespace {

std::mutex log_mutex;
ShareLog* active_log = nullptr;

struct Split {
  WeakTensor first_tensor;
  int count;
};
// The last call of OwnRows() while no log was active.
std::optional<Split> last_split;

void SetActiveLog(ShareLog* log) {
  const std::scoped_lock lock(log_mutex);
  active_log = log;
}

bool HasRows(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() > 0;
}

}  // namespace

Batch ShareOf(const Batch& batch, int count, int index) {
  Batch share = batch;
  for (at::Tensor& tensor : share) {
    if (HasRows(tensor)) tensor = tensor.tensor_split(count)[index];
  }
  return share;
}

void ShareLog::During(absl::FunctionRef<void()> work) {
  SetActiveLog(this);
  const absl::Cleanup end = [] { SetActiveLog(nullptr); };
  work();
}

void ShareLog::NoteIfSplitBefore(const Batch& batch) {
  const std::scoped_lock lock(log_mutex);
  if (last_split && !batch.empty() &&
      last_split->first_tensor.lock() == batch[0].getIntrusivePtr()) {
    Note(batch, last_split->count);
  }
}

void ShareLog::Note(const Batch& batch, int count) {
  std::vector<std::string>& digests = digests_[count];
  digests.resize(count);
  for (int index = 0; index < count; ++index) {
    for (const at::Tensor& rows : ShareOf(batch, count, index)) {
      if (HasRows(rows) && rows.numel() > 0)
        digests[index] += Summary(Leaf{.tensor = rows});
    }
  }
}

std::optional<Finding> ShareLog::FindEqualShares() const {
  for (const auto& [count, digests] : digests_) {
    std::map<std::string, std::vector<int>> by_digest;
    for (int index = 0; index < count; ++index)
      by_digest[digests[index]].push_back(index);
    for (const auto& [digest, ranks] : by_digest) {
      if (digest.empty() || ranks.size() < 2) continue;
      return Finding{
          Kind::kError,
          absl::StrCat("OwnRows() gave equal shares to ", NameRanks(ranks),
                       count == WorldSize() ? "" : " of their group",
                       ", so between them any scheme would pass"),
          "Equal rows give equal gradients, with or without a collective. Use "
          "a batch whose rows differ, such as one from randn()."};
    }
  }
  return std::nullopt;
}

}  // namespace internal::inline expect

Batch OwnRows(const Batch& batch,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const int count = group ? group->getSize() : WorldSize();
  const std::scoped_lock lock(internal::log_mutex);
  if (internal::active_log != nullptr) {
    internal::active_log->Note(batch, count);
  } else if (!batch.empty() && batch[0].defined()) {
    internal::last_split = {internal::WeakTensor(batch[0].getIntrusivePtr()),
                            count};
  }
  return internal::ShareOf(batch, count, group ? group->getRank() : Rank());
}

}  // namespace lockstep
