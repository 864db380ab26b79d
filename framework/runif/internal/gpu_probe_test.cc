#include "lockstep/runif/internal/gpu_probe.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline runif {
namespace {

using ::testing::ElementsAre;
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
  EXPECT_THAT(Probe("88").uuids,
              ElementsAre("GPU-00000000-0000-0000-0000-000000000000",
                          "GPU-00000000-0000-0000-0000-000000000001"));
}

TEST(ProbeGpus, CountsTheMigSlicesOfACardAsOneGpu) {
  EXPECT_THAT(
      Probe("mm8"),
      FieldsAre(2, true, "",
                ElementsAre("MIG-00000000-0000-0000-0000-000000000000",
                            "GPU-00000000-0000-0000-0000-000000000002")));
}

TEST(ProbeGpus, FindsNoneIfTheDriverIsOfAnEarlierMajorVersion) {
  // This makes the fake the program's CUDA runtime too, which is 13.2.
  ASSERT_NE(dlopen(kDriver, RTLD_LAZY | RTLD_GLOBAL), nullptr);
  setenv("FAKE_DRIVER_VERSION", "12090", 1);
  EXPECT_THAT(Probe("88"),
              FieldsAre(0, false,
                        "the NVIDIA driver is for CUDA 12, and this build "
                        "needs one for CUDA 13",
                        IsEmpty()));
  setenv("FAKE_DRIVER_VERSION", "13000", 1);
  EXPECT_EQ(Probe("88").count, 2);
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
