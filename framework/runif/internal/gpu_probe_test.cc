#include "lockstep/runif/internal/gpu_probe.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline runif {
namespace {

using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr char kDriver[] = "framework/runif/libfake_driver.so";

Gpus Probe(const char* gpus) {
  setenv("FAKE_GPUS", gpus, 1);
  return ProbeGpus(kDriver);
}

int Initialise() {
  void* driver = dlopen(kDriver, RTLD_LAZY);
  return reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0);
}

std::string InFork(absl::FunctionRef<int()> function) {
  return RunInChild([&] { return std::to_string(function()); },
                    absl::Minutes(1))
      .value();
}

TEST(ProbeGpus, HasBf16OnlyIfEveryGpuHas) {
  EXPECT_THAT(Probe("898"), FieldsAre(3, true, "", SizeIs(3)));
  EXPECT_THAT(Probe("878"), FieldsAre(3, false, "", SizeIs(3)));
}

TEST(ProbeGpus, TellsThemApart) {
  EXPECT_THAT(
      Probe("88").uuids,
      testing::ElementsAre(std::string(32, '0'), std::string(31, '0') + "1"));
}

TEST(ProbeGpus, SaysWhyThereAreNone) {
  EXPECT_THAT(
      ProbeGpus("/no/such.so"),
      FieldsAre(0, false, "this machine has no GPU, or no NVIDIA driver",
                IsEmpty()));
  unsetenv("CUDA_VISIBLE_DEVICES");
  EXPECT_EQ(Probe("").note, "this machine has no GPU");
  setenv("CUDA_VISIBLE_DEVICES", "7", 1);
  EXPECT_THAT(Probe("").note, HasSubstr("within CUDA_VISIBLE_DEVICES=7"));
  EXPECT_THAT(Probe("error"),
              FieldsAre(0, false, HasSubstr("error 803"), IsEmpty()));
  EXPECT_THAT(Probe("crash"),
              FieldsAre(0, false, HasSubstr("SIGKILL"), IsEmpty()));
}

TEST(ProbeGpus, LeavesCudaUsableInLaterForks) {
  ASSERT_EQ(Probe("88").count, 2);
  EXPECT_EQ(InFork(Initialise), "0");
}

TEST(ProbeGpus, CountsInAProcessThatHasInitialisedCuda) {
  setenv("FAKE_GPUS", "88", 1);
  EXPECT_EQ(InFork([] { return Initialise() == 0 ? Probe("88").count : -1; }),
            "2");
}

}  // namespace
}  // namespace lockstep::internal::inline runif
