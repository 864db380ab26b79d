#include "lockstep/harness/internal/supervisor/shards.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "lockstep/harness/internal/gtest/gtest_internals.h"

namespace lockstep::internal::inline supervisor {

void EvenOutShards(const Plan& plan) {
  struct Entry {
    std::string_view kind;
    testing::TestSuite* suite;
    testing::TestInfo* test;
  };
  std::vector<Entry> entries;
  // Each shard keeps its positions in the list, and so the number of its tests.
  std::vector<bool> in_this_shard;
  for (testing::TestSuite* suite : AllSuites()) {
    for (testing::TestInfo* test : TestsOfAllShards(*suite)) {
      entries.push_back({plan.CaseOf(*test).shape.suffix, suite, test});
      in_this_shard.push_back(test->should_run());
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::kind);
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (entry.test->should_run() != in_this_shard[i])
      SetInThisShard(*entry.suite, *entry.test, in_this_shard[i]);
  }
}

}  // namespace lockstep::internal::inline supervisor
