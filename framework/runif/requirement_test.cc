#include "lockstep/runif/requirement.h"

#include <stdexcept>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr char kMet[] = "met";

std::string On(const Machine& machine, const Requirement& requirement) {
  return requirement(machine).value_or(kMet);
}

TEST(Requirement, CountsGpus) {
  EXPECT_EQ(On({}, MinGpus(0)), kMet);
  EXPECT_EQ(On({.gpus = 2}, MinGpus(2)), kMet);
  EXPECT_EQ(On({.gpus = 1}, MinGpus(2)), "needs 2 GPUs, found 1");
  EXPECT_EQ(On({.gpu_note = "no driver"}, MinGpus(1)),
            "needs 1 GPU, found 0 (no driver)");
  EXPECT_THROW(MinGpus(-1), std::invalid_argument);
}

TEST(Requirement, Bf16NeedsAGpu) {
  EXPECT_EQ(On({.gpus = 1, .gpu_bf16 = true}, GpuBf16()), kMet);
  EXPECT_EQ(On({.gpus = 1}, GpuBf16()),
            "needs GPUs with bf16, found one without");
  EXPECT_EQ(On({.gpu_bf16 = true}, GpuBf16()), "needs GPUs with bf16, found 0");
}

TEST(Requirement, NamesPlatforms) {
  const Machine windows{.platform = Platform::kWindows};
  EXPECT_EQ(On(windows, OnlyOn(Platform::kWindows)), kMet);
  EXPECT_EQ(On(windows, OnlyOn(Platform::kLinux)),
            "needs Linux, found Windows");
  EXPECT_EQ(On(windows, SkipOn(Platform::kMacOs)), kMet);
  EXPECT_EQ(On(windows, SkipOn(Platform::kWindows)),
            "needs a platform other than Windows");
}

TEST(Requirement, NamesEachMissingFeature) {
  const Machine gloo{.features = {Feature::kGloo}};
  EXPECT_EQ(On(gloo, BuiltWith(Feature::kGloo)), kMet);
  EXPECT_EQ(On(gloo, BuiltWith(Feature::kCuda)),
            "needs a LibTorch built with CUDA");
  EXPECT_EQ(On(gloo, BuiltWith(Feature::kDistributed)),
            "needs a LibTorch built with distributed support");
  EXPECT_EQ(On(gloo, BuiltWith(Feature::kNccl)),
            "needs a LibTorch built with NCCL");
  EXPECT_EQ(On(gloo, BuiltWith(Feature::kRpc)),
            "needs a LibTorch built with RPC");
}

TEST(Requirement, ComparesVersionsAsNumbers) {
  const Machine machine{.libtorch = Version{2, 10, 1}};
  for (const char* lower : {"2", "2.9", "2.9.9", "2.10", "2.10.1"}) {
    EXPECT_EQ(On(machine, MinLibTorch(lower)), kMet) << lower;
    EXPECT_NE(On(machine, LibTorchBelow(lower)), kMet) << lower;
  }
  for (const char* higher : {"2.10.2", "2.11", "2.100", "10"}) {
    EXPECT_NE(On(machine, MinLibTorch(higher)), kMet) << higher;
    EXPECT_EQ(On(machine, LibTorchBelow(higher)), kMet) << higher;
  }
  EXPECT_EQ(On({}, LibTorchBelow("3")), "needs LibTorch below 3.0, found none");
}

TEST(Requirement, ReadsVersionsAsPeopleWriteThem) {
  for (const char* text : {"2.12", " V2.12.0 ", "2.12.0+cu130", "2.12.0a0",
                           "2.12.0.dev20260101", "2.12rc1"}) {
    EXPECT_EQ(On({.libtorch = Version{2, 10, 1}}, MinLibTorch(text)),
              "needs LibTorch 2.12 or later, found 2.10.1");
  }
  for (const char* text : {"", "latest", "2..1", "2,12", "1.2.3.4", "-2"}) {
    EXPECT_THAT([&] { MinLibTorch(text); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("like 2.12")))
        << text;
  }
}

TEST(Requirement, TellsSanitizersApart) {
  const Machine thread{.sanitizers = {Sanitizer::kThread}};
  EXPECT_EQ(On({}, NoSanitizer()), kMet);
  EXPECT_THAT(On(thread, NoSanitizer()), HasSubstr("found ThreadSanitizer"));
  EXPECT_EQ(On(thread, NoSanitizer(Sanitizer::kAddress)), kMet);
  EXPECT_NE(On(thread, NoSanitizer(Sanitizer::kThread)), kMet);
  EXPECT_EQ(On(thread, WithSanitizer(Sanitizer::kThread)), kMet);
  EXPECT_EQ(On(thread, WithSanitizer(Sanitizer::kAddress)),
            "needs a build with AddressSanitizer");
}

TEST(Requirement, NamesAPredicateAndTheStandaloneFlag) {
  const auto never = [] { return false; };
  EXPECT_EQ(On({}, Predicate("luck", never)), "needs luck");
  EXPECT_EQ(On({}, Predicate("needs luck", never)), "needs luck");
  EXPECT_THAT(On({}, Standalone()), HasSubstr("--lockstep_standalone"));
  EXPECT_EQ(On({.standalone = true}, Standalone()), kMet);
}

TEST(ScopedMachine, Nests) {
  {
    const ScopedMachine outer({.platform = Platform::kMacOs});
    {
      const ScopedMachine inner({.platform = Platform::kWindows});
      EXPECT_EQ(ThisMachine().platform, Platform::kWindows);
    }
    EXPECT_EQ(ThisMachine().platform, Platform::kMacOs);
  }
  EXPECT_EQ(ThisMachine().platform, Platform::kLinux);
}

}  // namespace
}  // namespace lockstep
