#include "lockstep/expect/internal/open_groups.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/groups/checked.h"
#include "lockstep/groups/internal/checked_groups.h"

namespace lockstep::internal::inline expect {
namespace {

// A program may keep the backend, checked or not, and drop the group.
size_t ReferencesToBackendOf(const GroupPtr& group) {
  const auto backend = group->getDefaultBackend();
  const auto real = Unwrap(backend);
  return backend.use_count() + real.use_count();
}

bool IsOnRealNccl(const GroupPtr& group) {
  return group->getBackendType() == c10d::ProcessGroup::BackendType::NCCL;
}

}  // namespace

bool OpenGroups::Entry::IsDropped() const {
  return !kept && group.use_count() == 1 &&
         ReferencesToBackendOf(group) == own_references &&
         !HasCallsInFlight(*group->getDefaultBackend());
}

void OpenGroups::Add(const GroupPtr& group, std::vector<int> ranks,
                     c10::intrusive_ptr<c10d::Store> store) {
  const std::scoped_lock lock(mutex_);
  entries_.push_back({group, std::move(ranks), std::move(store),
                      ReferencesToBackendOf(group)});
}

void OpenGroups::KeepAll() {
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : entries_) entry.kept = true;
}

void OpenGroups::CloseDropped(int barrier_id,
                              absl::FunctionRef<void()> barrier) {
  const std::string key = absl::StrCat("dropped/", barrier_id);
  std::set<const c10d::ProcessGroup*> dropped;
  {
    const std::scoped_lock lock(mutex_);
    for (const Entry& entry : entries_) {
      if (!entry.IsDropped()) continue;
      entry.store->add(key, 1);
      dropped.insert(entry.group.get());
    }
  }
  barrier();
  CloseIf([&](const Entry& entry) {
    return dropped.contains(entry.group.get()) &&
           entry.store->add(key, 0) == std::ssize(entry.ranks);
  });
}

void OpenGroups::CloseAll() {
  CloseIf([](const Entry& entry) { return !entry.kept; });
}

void OpenGroups::CloseIf(absl::FunctionRef<bool(const Entry&)> closes) {
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : std::views::reverse(entries_)) {
    if (!closes(entry)) continue;
    if (IsOnRealNccl(entry.group)) entry.group->shutdown();
    entry.group.reset();
  }
  std::erase_if(entries_, [](const Entry& entry) { return !entry.group; });
}

// Gloo groups are left open. They hold only threads and sockets, which end with
// the process, and their destructor would wait for work that may never finish.
void OpenGroups::Leave(bool orderly) {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : std::views::reverse(entries_)) {
    if (IsOnRealNccl(entry.group))
      orderly ? entry.group->shutdown() : entry.group->abort();
  }
}

std::vector<int> OpenGroups::MembersOf(const GroupPtr& group) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, group, &Entry::group);
  return found == entries_.end() ? std::vector<int>() : found->ranks;
}

}  // namespace lockstep::internal::inline expect
