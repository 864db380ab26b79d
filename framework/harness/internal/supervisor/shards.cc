#include "lockstep/harness/internal/supervisor/shards.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "lockstep/harness/internal/gtest/gtest_internals.h"

namespace lockstep::internal::inline supervisor {

void EvenOutShards(const Plan& plan) {
  struct Card {
    std::string_view kind;
    testing::TestSuite* suite;
    testing::TestInfo* test;
  };
  std::vector<Card> cards;
  // Each shard keeps its turns, and so the number of its tests.
  std::vector<bool> own_turns;
  for (testing::TestSuite* suite : AllSuites()) {
    for (testing::TestInfo* test : TestsOfAllShards(*suite)) {
      const Case* known = plan.Find(*test);
      cards.push_back(
          {known != nullptr ? known->shape.suffix : std::string_view(), suite,
           test});
      own_turns.push_back(test->should_run());
    }
  }
  std::ranges::stable_sort(cards, {}, &Card::kind);
  for (size_t turn = 0; turn < cards.size(); ++turn) {
    const Card& card = cards[turn];
    if (card.test->should_run() != own_turns[turn])
      SetInThisShard(*card.suite, *card.test, own_turns[turn]);
  }
}

}  // namespace lockstep::internal::inline supervisor
