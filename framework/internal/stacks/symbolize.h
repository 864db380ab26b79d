// Gives names and source lines to raw stacks.

#ifndef LOCKSTEP_INTERNAL_STACKS_SYMBOLIZE_H_
#define LOCKSTEP_INTERNAL_STACKS_SYMBOLIZE_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline stacks {

struct Frame {
  std::string function;  // Without parameters. Empty if unknown.
  std::string location;  // "file.cc:12", or failing that "libx.so+0x1f".

  bool operator==(const Frame&) const = default;
};

struct NamedStacks {
  // Keyed by the raw stack's text.
  std::map<std::string, std::vector<Frame>> frames;
  std::string problem;  // Why source lines are missing, if they are.
};

// Symbolizes the texts of RawStack objects. Source lines are looked up in a
// child process, and are left out if that takes longer than `limit`.
NamedStacks Symbolize(const std::set<std::string>& raw_stacks,
                      absl::Duration limit);

// Symbolizes stacks in a child process while the caller does other work.
class EarlySymbolizer {
 public:
  EarlySymbolizer(const std::set<std::string>& raw_stacks,
                  absl::Duration limit);

  // Like Symbolize(), but takes what it can from the child. Call it only once.
  NamedStacks Finish(std::set<std::string> raw_stacks);

 private:
  const absl::Duration limit_;
  ChildCall child_;
};

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_SYMBOLIZE_H_
