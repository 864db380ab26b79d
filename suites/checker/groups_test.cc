// Meshes, the names of groups, and checks among their members.

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

World Meshed(int size) {
  return Ranks(size).Backends(Backend::kGloo, Backend::kNcclOnCpu);
}

int64_t SumOfRanksIn(const GroupPtr& group) {
  const at::Tensor sum =
      at::full({1}, Rank(), at::device(Device()).dtype(at::kLong));
  AllReduce(sum, group)->wait();
  return sum.item<int64_t>();
}

DIST_TEST(AMesh, VariesItsLastAxisFastest, Meshed(6)) {
  const Mesh mesh({{"dp", 2}, {"tp", 3}});
  const int row = Rank() / 3;
  const int column = Rank() % 3;
  EXPECT_THAT(mesh.coordinates(), ElementsAre(row, column));
  EXPECT_THAT(mesh.ranks("dp"), ElementsAre(column, column + 3));
  EXPECT_EQ(mesh.group("tp")->getRank(), mesh.coordinate("tp"));
  EXPECT_EQ(SumOfRanksIn(mesh.group("tp")), 9 * row + 3);
  EXPECT_EQ(SumOfRanksIn(mesh.group("dp")), 2 * column + 3);
  EXPECT_REPLICATED(row, mesh.group("tp"));
  EXPECT_DISTINCT(row, mesh.group("dp"));
}

DIST_TEST(AMesh, GivesOneAxisTheRemainingRanks, Ranks(4)) {
  const Mesh mesh({{"pp", 2}, {"dp", -1}, {"tp", 1}});
  EXPECT_EQ(mesh.size("dp"), 2);
  EXPECT_EQ(SumOfRanksIn(mesh.group("tp")), Rank());
  EXPECT_EQ(SumOfRanksIn(Mesh({{"tp", 4}}).group("tp")), 6);
}

DIST_TEST(AMesh, RefusesAxesThatDoNotFit, Ranks(2)) {
  const auto refuses = [](const std::vector<Mesh::Axis>& axes,
                          const char* why) {
    EXPECT_THAT([&] { Mesh{axes}; },
                ThrowsMessage<std::invalid_argument>(HasSubstr(why)));
  };
  refuses({{"dp", 2}, {"tp", 3}}, "has 6 ranks, and the world has 2");
  refuses({{"dp", -1}, {"tp", 3}}, "a multiple of 3");
  refuses({{"dp", -1}, {"tp", -1}}, "only one may be -1");
  refuses({{"dp", 0}}, "from 1 up");
  refuses({{"dp", INT64_MAX}, {"tp", 2}}, "more ranks");
  refuses({{"dp", 1}, {"dp", 2}}, "a different name");
  refuses({}, "needs an axis");
  refuses({{"world", 2}}, "that of Group()");
  EXPECT_THAT(
      [] { Mesh({{"tp", 2}}).group("TP"); },
      ThrowsMessage<std::invalid_argument>(HasSubstr("has no axis \"TP\"")));
  EXPECT_THAT([] { Mesh({{Rank() == 0 ? "dp" : "tp", 2}}); },
              ThrowsMessage<std::logic_error>(HasSubstr("the same call")));
}

World NamesGroup(const std::string& name, int size) {
  return Meshed(size).FailsWith(kCollectiveMismatch,
                                {"in group \"" + name + "\""});
}

void DisagreeIn(const GroupPtr& group) {
  if (group)
    AllReduce(at::ones({1 + group->getRank()}, Device()), group)->wait();
}

DIST_TEST(AReport, NamesTheAxisOfAMesh, NamesGroup("tp", 4)) {
  const Mesh mesh({{"dp", 2}, {"tp", 2}});
  DisagreeIn(mesh.group("tp"));
}

DIST_TEST(AReport, HasTheNameGivenToNewGroup, NamesGroup("ends", 3)) {
  const GroupPtr group = NewGroup({0, 2}, "ends");
  if (group) group->setGroupName("7");
  DisagreeIn(group);
}

DIST_TEST(AReport, HasANameThatIsSetLater, NamesGroup("experts", 2)) {
  const GroupPtr group = NewGroup({0, 1});
  group->setGroupName("experts");
  DisagreeIn(group);
}

GroupPtr Split(const std::vector<int>& ranks,
               const std::optional<std::string>& name) {
  return Group()->splitGroup(ranks, std::nullopt, std::nullopt, name,
                             std::nullopt);
}

DIST_TEST(AReport, HasTheNameOfASplit, NamesGroup("stage", 3)) {
  DisagreeIn(Rank() == 0 ? Split({0}, "first") : Split({1, 2}, "stage"));
}

DIST_TEST(AReport, SaysWhereASplitWithoutANameCameFrom,
          NamesGroup("split of world", 2)) {
  DisagreeIn(Split({0, 1}, std::nullopt));
}

DIST_TEST(ACheck, IsAmongTheMembersOfASplit, Meshed(4)) {
  const GroupPtr half =
      Split({Rank() % 2, Rank() % 2 + 2}, Rank() % 2 == 0 ? "even" : "odd");
  EXPECT_THAT(GatherValues(Rank(), half),
              ElementsAre(Rank() % 2, Rank() % 2 + 2));
  EXPECT_REPLICATED(Rank() % 2, half->getBackend(Device().type()));
  EXPECT_THAT([&] { Among(Unwrap(half->getBackend(Device().type()))); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("Checked()")));
}

}  // namespace
}  // namespace lockstep::checker_test
