#include "lockstep/train/internal/layout.h"

#include <stdexcept>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline train {
namespace {

using enum Strategy;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::nullopt_t kCpu = std::nullopt;
constexpr std::nullopt_t kInThisProcess = std::nullopt;

Cluster SecondOfTwoOnANode(ClusterKind kind = ClusterKind::kTorchrun) {
  return {.kind = kind,
          .rank = 1,
          .world_size = 2,
          .local_rank = 1,
          .local_world_size = 2};
}

TEST(Layout, LaunchesOnlyWhereTheStrategySaysSo) {
  EXPECT_THAT(LayOut(kSingle, 1, kCpu, {}),
              FieldsAre(_, kInThisProcess, 1, IsEmpty()));
  EXPECT_THAT(LayOut(kDdpCpu, 2, kCpu, {}),
              FieldsAre(_, StartMethod::kSpawn, 2, IsEmpty()));
  EXPECT_THAT(LayOut(kDdpCpu, 2, kCpu, SecondOfTwoOnANode()),
              FieldsAre(_, kInThisProcess, 1, IsEmpty()));
  EXPECT_THAT(LayOut(kDdpSpawn, 3, kCpu, {}),
              FieldsAre(_, StartMethod::kSpawn, 3, IsEmpty()));
  EXPECT_THAT(LayOut(kDdpFork, 3, kCpu, {}),
              FieldsAre(_, StartMethod::kFork, 3, IsEmpty()));
  EXPECT_THAT(LayOut(kDdp2, 2, 2, {}),
              FieldsAre(_, kInThisProcess, 2, ElementsAre(0, 1)));
}

TEST(Layout, GivesTheProcessesOfANodeDifferentGpus) {
  EXPECT_THAT(LayOut(kDdp, 2, 2, SecondOfTwoOnANode()).gpus, ElementsAre(1));
  EXPECT_THAT(LayOut(kDdpSpawn, 2, 4, SecondOfTwoOnANode()).gpus,
              ElementsAre(2, 3));
  EXPECT_THAT(LayOut(kDdp, 1, 1, SecondOfTwoOnANode(ClusterKind::kSlurm)).gpus,
              ElementsAre(0));
}

TEST(Layout, SaysWhatToChange) {
  const auto problem = [](Strategy strategy, int devices,
                          std::optional<int> gpus,
                          const Cluster& cluster = {}) {
    try {
      LayOut(strategy, devices, gpus, cluster);
      return std::string();
    } catch (const std::invalid_argument& error) {
      return std::string(error.what());
    }
  };
  EXPECT_THAT(problem(kDdpSpawn, 0, kCpu), HasSubstr("at least 1 device"));
  EXPECT_THAT(problem(kSingle, 2, kCpu), HasSubstr("single uses 1 device"));
  EXPECT_THAT(problem(kDdpCpu, 1, 1), HasSubstr("uses no GPU"));
  EXPECT_THAT(problem(kDdp, 2, kCpu),
              HasSubstr("this node has 1 for 2 devices"));
  EXPECT_THAT(problem(kDdp2, 2, kCpu, SecondOfTwoOnANode()),
              HasSubstr("one rank on each node"));
  EXPECT_THAT(problem(kDdp, 1, 1, SecondOfTwoOnANode()),
              HasSubstr("needs 2 GPUs on this node, and found 1"));
  const ScopedMachine windows({.platform = Platform::kWindows});
  EXPECT_THAT(problem(kDdpFork, 2, kCpu),
              HasSubstr("lacks the start method \"fork\""));
}

TEST(Strategies, AreParsedAsPeopleTypeThem) {
  for (const Strategy strategy :
       {kSingle, kDdp, kDdpCpu, kDdp2, kDdpSpawn, kDdpFork}) {
    EXPECT_EQ(ParseStrategy(NameOf(strategy)), strategy);
  }
  EXPECT_EQ(ParseStrategy(" DDP-Spawn\n"), kDdpSpawn);
  EXPECT_THAT([] { ParseStrategy("fsdp"); },
              testing::ThrowsMessage<std::invalid_argument>(
                  HasSubstr("\"fsdp\". There are: single, ddp, ")));
}

}  // namespace
}  // namespace lockstep::internal::inline train
