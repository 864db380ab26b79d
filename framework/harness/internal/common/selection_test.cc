#include "lockstep/harness/internal/common/selection.h"

#include <random>

#include "gtest/gtest.h"

namespace lockstep::internal::inline harness {
namespace {

bool Covers(std::string_view text,
            const std::vector<Requirement>& requirements) {
  std::vector<Demand> demands;
  demands.reserve(requirements.size());
  for (const Requirement& each : requirements)
    demands.push_back(each.internal_demand());
  return Selection::Parse(text).value().Covers(demands);
}

TEST(Selection, KnowsEveryRequirementByOneTopic) {
  const std::pair<std::string_view, Requirement> all[] = {
      {"gpus", MinGpus(2)},
      {"gpus", GpuBf16()},
      {"standalone", Standalone()},
      {"platform", OnlyOn(Platform::kLinux)},
      {"platform", SkipOn(Platform::kLinux)},
      {"sanitizer", NoSanitizer()},
      {"sanitizer", NoSanitizer(Sanitizer::kThread)},
      {"sanitizer", WithSanitizer(Sanitizer::kThread)},
      {"libtorch", MinLibTorch("2")},
      {"libtorch", LibTorchBelow("3")},
      {"cuda", BuiltWith(Feature::kCuda)},
      {"distributed", BuiltWith(Feature::kDistributed)},
      {"gloo", BuiltWith(Feature::kGloo)},
      {"nccl", BuiltWith(Feature::kNccl)},
      {"rpc", BuiltWith(Feature::kRpc)},
      {"predicate", Predicate("luck", [] { return true; })},
      {"predicate",
       [](const Machine&) { return std::optional<std::string>(); }}};
  for (const auto& [own, requirement] : all) {
    for (const std::string_view topic : kTopics)
      EXPECT_EQ(Covers(topic, {requirement}), topic == own)
          << topic << " " << own;
  }
}

TEST(Selection, TakesAnyTermAndNoExcludedOne) {
  EXPECT_TRUE(Covers("rpc,gpus", {MinGpus(1)}));
  EXPECT_FALSE(Covers("gpus,-standalone", {MinGpus(1), Standalone()}));
  EXPECT_TRUE(Covers("-gpus", {}));
  EXPECT_TRUE(Covers("all,-gpus", {Standalone()}));
  EXPECT_FALSE(Covers("gpus", {MinGpus(0)}));
}

TEST(Selection, BoundsTheMostGpusThatATestNeeds) {
  EXPECT_TRUE(Covers("gpus:2", {MinGpus(1), MinGpus(2)}));
  EXPECT_FALSE(Covers("gpus:2", {MinGpus(1), MinGpus(3)}));
}

TEST(Selection, ReadsWhatPeopleType) {
  EXPECT_TRUE(Covers(" GPU : 2 , - Sanitizers ", {MinGpus(2)}));
  EXPECT_TRUE(Covers("predicate:imagenet",
                     {Predicate("the ImageNet files", [] { return true; })}));
  EXPECT_FALSE(Covers("predicate:coco",
                      {Predicate("the ImageNet files", [] { return true; })}));
  EXPECT_TRUE(Selection::Parse(" None ").value().empty());
  for (const char* text :
       {"", ",", "gpus,", "gpsu", "gpus:0", "gpus:", "gpus:x", "rpc:2",
        "predicate:", "all:1", "none,gpus"})
    EXPECT_FALSE(Selection::Parse(text)) << text;
}

TEST(Selection, ReadsItsOwnTextBackTheSame) {
  constexpr std::array kPieces = {"gpus", "ALL", "rpc", "predicate", ":",   ",",
                                  ",",    "-",   "2",   " ",         "\xff"};
  std::minstd_rand random(1);
  int parsed = 0;
  for (int i = 0; i < 20000; ++i) {
    std::string text;
    for (size_t n = random() % 6; n > 0; --n)
      text += kPieces.at(random() % kPieces.size());
    const std::optional<Selection> selection = Selection::Parse(text);
    if (!selection) continue;
    ++parsed;
    const Demand gpus{"gpus", "", 2};
    EXPECT_EQ(Selection::Parse(selection->text()).value().Covers({gpus}),
              selection->Covers({gpus}))
        << text;
  }
  EXPECT_GT(parsed, 500);
}

}  // namespace
}  // namespace lockstep::internal::inline harness
