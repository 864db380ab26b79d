#include "lockstep/expect/internal/parity/shares.h"

#include <algorithm>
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
  Shares shares;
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

// Returns the first row of rank `index`, or `rows` for the index `count`.
int64_t FirstRow(int64_t rows, Shares shares, int64_t count, int64_t index) {
  if (shares == Shares::kEven || count == 1)
    return index * (rows / count) + std::min(index, rows % count);
  if (shares == Shares::kUneven) {
    TORCH_CHECK(rows > count, "OwnRows: uneven shares need more rows than the ",
                count, " ranks, and there are ", rows);
    // Each rank has one row, and a part of the rest that grows with its index.
    return index +
           (rows - count) * (index * (index + 1)) / (count * (count + 1));
  }
  const int64_t before = shares == Shares::kFirstEmpty
                             ? std::max<int64_t>(index - 1, 0)
                             : std::min(index, count - 1);
  return rows * before / (count - 1);
}

// Any number of copies of one row have the same mean, and so the same digest.
std::string DigestOfRows(const at::Tensor& rows) {
  const at::Tensor first = rows.slice(0, 0, 1);
  const auto digest = [](const at::Tensor& tensor) {
    return Summary(Leaf{.tensor = tensor});
  };
  std::string all = digest(rows);
  return all == digest(first.expand_as(rows)) ? digest(first) : all;
}

}  // namespace

Batch ShareOf(const Batch& batch, int count, int index, Shares shares) {
  Batch share = batch;
  for (at::Tensor& tensor : share) {
    if (!HasRows(tensor)) continue;
    const int64_t rows = tensor.size(0);
    tensor = tensor.slice(0, FirstRow(rows, shares, count, index),
                          FirstRow(rows, shares, count, index + 1));
  }
  return share;
}

Batch TakeShare(const Batch& batch, Shares shares,
                const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const int count = group ? group->getSize() : WorldSize();
  Batch own = ShareOf(batch, count, group ? group->getRank() : Rank(), shares);
  const std::scoped_lock lock(log_mutex);
  if (active_log != nullptr) {
    active_log->Note(batch, count, shares);
  } else if (!batch.empty() && batch[0].defined()) {
    last_split = {WeakTensor(batch[0].getIntrusivePtr()), count, shares};
  }
  return own;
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
    Note(batch, last_split->count, last_split->shares);
  }
}

void ShareLog::Note(const Batch& batch, int count, Shares shares) {
  std::vector<std::string>& digests = digests_[count];
  digests.resize(count);
  for (int index = 0; index < count; ++index) {
    for (const at::Tensor& rows : ShareOf(batch, count, index, shares)) {
      if (HasRows(rows) && rows.numel() > 0)
        digests[index] += DigestOfRows(rows);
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
  return internal::TakeShare(batch, Shares::kEven, group);
}

}  // namespace lockstep
