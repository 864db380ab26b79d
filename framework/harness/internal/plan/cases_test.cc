#include "lockstep/harness/internal/plan/cases.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/common/selection.h"

namespace lockstep::internal::inline plan {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::vector<CaseShape> Shapes(const World& world) {
  return ShapesOf(world.internal_options()).value();
}

std::string Mistake(const World& world) {
  return std::string(ShapesOf(world.internal_options()).status().message());
}

std::vector<std::string> UnmetOn(const Machine& machine, const World& world) {
  std::vector<std::string> reasons;
  for (const Requirement& each :
       ImpliedRequirements(world.internal_options(), Shapes(world)[0],
                           /*with_libtorch=*/true)) {
    if (const auto reason = each(machine)) reasons.push_back(*reason);
  }
  return reasons;
}

TEST(ShapesOf, NamesOnlyWhatVaries) {
  EXPECT_THAT(Shapes(World(2)), ElementsAre(FieldsAre("", 2, Backend::kGloo)));
  EXPECT_THAT(Shapes(World::AllGpus(3)),
              ElementsAre(FieldsAre("", 3, Backend::kNccl)));
  EXPECT_THAT(Shapes(World(2).Backends(Backend::kGloo, Backend::kGlooOneGpu)),
              ElementsAre(FieldsAre("/gloo", 2, Backend::kGloo),
                          FieldsAre("/gloo_one_gpu", 2, Backend::kGlooOneGpu)));
  EXPECT_THAT(
      Shapes(
          World(std::vector{1024, 1}).Backends(Backend::kNccl, Backend::kGloo)),
      ElementsAre(FieldsAre("/1024ranks/nccl", 1024, Backend::kNccl),
                  FieldsAre("/1024ranks/gloo", 1024, Backend::kGloo),
                  FieldsAre("/1ranks/nccl", 1, Backend::kNccl),
                  FieldsAre("/1ranks/gloo", 1, Backend::kGloo)));
}

TEST(ImpliedRequirements, AreOneGpuForNcclOnOneAndNoneForNcclOnCpu) {
  const auto gpus = [](Backend backend) {
    const World world = World(4).Backends(backend);
    std::vector<Demand> demands;
    for (const Requirement& each :
         ImpliedRequirements(world.internal_options(), Shapes(world)[0],
                             /*with_libtorch=*/true))
      demands.push_back(each.internal_demand());
    return GpusFor(demands);
  };
  EXPECT_EQ(gpus(Backend::kNccl), 4);
  EXPECT_EQ(gpus(Backend::kNcclOneGpu), 1);
  EXPECT_EQ(gpus(Backend::kNcclOnCpu), 0);
}

TEST(ShapesOf, SaysWhatMakesNoSense) {
  EXPECT_THAT(Mistake(World()), HasSubstr("no size"));
  EXPECT_THAT(Mistake(World(2, 0)), HasSubstr("size is 0"));
  EXPECT_THAT(Mistake(World((int64_t{1} << 32) + 2)), HasSubstr("4294967298"));
  EXPECT_THAT(Mistake(World(2, 2)), HasSubstr("a size twice"));
  EXPECT_THAT(Mistake(World(2).Backends(Backend::kNccl, Backend::kNccl)),
              HasSubstr("a backend twice"));
  EXPECT_THAT(Mistake(World(2).Timeout({})), HasSubstr("Timeout() is 0"));
  EXPECT_THAT(Mistake(World(2).Threads(0)), HasSubstr("Threads() is 0"));
  EXPECT_THAT(Mistake(World(2).Env("A=1", "")), HasSubstr("without '='"));
  EXPECT_THAT(Mistake(World(2).Env("A", std::string(1, '\0'))),
              HasSubstr("NUL"));
  EXPECT_THAT(Mistake(World(2).Env("A", std::string(70'000, 'x'))),
              HasSubstr("64 KiB"));
}

TEST(ImpliedRequirements, FollowFromTheSizeAndTheBackend) {
  const Machine bare;
  const Machine one_gpu{
      .gpus = 1,
      .features = {Feature::kDistributed, Feature::kGloo, Feature::kNccl}};
  const World shared = World(4).Backends(Backend::kGlooOneGpu);
  EXPECT_THAT(UnmetOn(one_gpu, shared), IsEmpty());
  EXPECT_THAT(UnmetOn(bare, shared.NoGroup()),
              ElementsAre("needs 1 GPU, found 0"));
  EXPECT_THAT(UnmetOn(one_gpu, World(4).Backends(Backend::kNccl)),
              ElementsAre("needs 4 GPUs, found 1"));
  EXPECT_THAT(UnmetOn(one_gpu, World::AllGpus(2).Backends(Backend::kGloo)),
              ElementsAre("needs 2 GPUs, found 1"));
  EXPECT_THAT(UnmetOn(bare, World(2)),
              ElementsAre(HasSubstr("distributed"), HasSubstr("Gloo")));
}

TEST(FilterForCases, WidensOnlyPatternsThatNameASplitTest) {
  const std::vector<std::string> split = {"S.A", "S.B", "P/S.C/0"};
  EXPECT_EQ(FilterForCases("S.A:S.Plain", split), "S.A:S.Plain:S.A/*");
  EXPECT_EQ(FilterForCases("*/0-*.B", split), "*/0:P/S.C/0/*-*.B:S.B/*");
  for (const char* filter : {"", "*", "-S.*", "S.A/2ranks", "S.AB-"}) {
    EXPECT_EQ(FilterForCases(filter, split), filter);
  }
}

}  // namespace
}  // namespace lockstep::internal::inline plan
