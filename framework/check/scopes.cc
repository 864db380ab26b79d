#include "lockstep/check/scopes.h"

#include <atomic>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

std::atomic<int> open_allows[internal::kKindCount];

thread_local std::string labels;

}  // namespace

CallLabel::CallLabel(std::string_view label) : outer_size_(labels.size()) {
  absl::StrAppend(&labels, labels.empty() ? "" : "/", label);
}

CallLabel::~CallLabel() { labels.resize(outer_size_); }

Allow::Allow(FailureKind kind) : kind_(kind) {
  if (!internal::IsCheckerKind(kind) && kind != FailureKind::kException) {
    throw std::invalid_argument(absl::StrCat(
        "lockstep::Allow takes a kind that the checker finds, and ",
        internal::KindName(kind), " is none. See World::FailsWith()"));
  }
  ++open_allows[static_cast<int>(kind)];
}

Allow::~Allow() { --open_allows[static_cast<int>(kind_)]; }

namespace internal::inline check {

KindSet AllowedNow() {
  KindSet kinds = 0;
  for (int i = 0; i < kKindCount; ++i) {
    if (open_allows[i] > 0) kinds |= KindSet{1} << i;
  }
  return kinds;
}

std::string& LabelNow() { return labels; }

}  // namespace internal::inline check
}  // namespace lockstep
