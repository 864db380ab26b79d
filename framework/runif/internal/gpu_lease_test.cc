#include "lockstep/runif/internal/gpu_lease.h"

#include <array>
#include <atomic>
#include <optional>
#include <random>
#include <thread>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline runif {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

absl::Status GiveUp() { return absl::UnavailableError("taken"); }
absl::Status Wait() { return absl::OkStatus(); }

std::vector<Gpu> Named(const char* names) {
  const std::vector<std::string> each = absl::StrSplit(names, ',');
  return GpusOf({.gpus = static_cast<int>(each.size())}, names);
}

TEST(GpusOf, KeepsTheNamesOfTheVariableAndTheIdsOfTheDriver) {
  const Machine machine{.gpus = 2, .gpu_uuids = {"a", "b"}};
  EXPECT_THAT(GpusOf(machine, nullptr),
              ElementsAre(FieldsAre("0", "a"), FieldsAre("1", "b")));
  EXPECT_THAT(GpusOf(machine, "3, GPU-8f,-1,0"),
              ElementsAre(FieldsAre("3", "a"), FieldsAre("GPU-8f", "b")));
  EXPECT_THAT(GpusOf({.gpus = 1}, "5"), ElementsAre(FieldsAre("5", "5")));
}

TEST(GpusOf, NamesAGpuByItsUuidAndLocksTheBytesOfEarlierReleases) {
  EXPECT_THAT(
      GpusOf({.gpus = 2, .gpu_uuids = {"GPU-0a-1b", "MIG-2c-3d"}}, "1,0"),
      ElementsAre(FieldsAre("GPU-0a-1b", "0a1b"),
                  FieldsAre("MIG-2c-3d", "2c3d")));
}

class Leasing : public testing::Test {
 protected:
  absl::StatusOr<GpuLease> Take(
      const char* names, int count,
      absl::FunctionRef<absl::Status()> may_wait = GiveUp) const {
    return GpuLease::Take(dir_.path() / "lock", Named(names), count, may_wait);
  }

  const PrivateDir dir_ = PrivateDir::Make().value();
};

TEST_F(Leasing, TakesFreeGpusAndGivesThemBack) {
  std::optional<GpuLease> first = Take("0,1,2", 2).value();
  EXPECT_EQ(first->names(), "0,1");
  EXPECT_EQ(Take("0,1,2", 1)->names(), "2");
  EXPECT_FALSE(Take("0,1,2", 2).ok());
  first.reset();
  EXPECT_EQ(Take("2,1,0", 3)->names(), "2,1,0");
}

TEST_F(Leasing, LetsNoLaterTestOvertakeOneThatWaits) {
  std::optional<GpuLease> small = Take("0,1", 1).value();
  const auto large = Take("0,1", 2, [&] {
    EXPECT_FALSE(Take("1", 1).ok());
    EXPECT_TRUE(Take("2,3", 2).ok()) << "other GPUs are none of its business";
    small.reset();
    return absl::OkStatus();
  });
  EXPECT_EQ(large->names(), "0,1");
  EXPECT_FALSE(small);
}

TEST_F(Leasing, RefusesWhatCannotBe) {
  EXPECT_THAT(Take("0", 2, Wait).status().message(), HasSubstr("2 of 1"));
  EXPECT_THAT(
      GpuLease::Take("/no/such/file", Named("0"), 1, Wait).status().message(),
      HasSubstr("cannot open /no/such/file"));
}

TEST_F(Leasing, NeverSharesAGpuAndNeverDeadlocks) {
  constexpr std::array kViews = {"0,1,2,3", "3,2,1,0", "1,2", "2,0,3"};
  std::array<std::atomic<int>, 4> users = {};
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int seed = 0; seed < 8; ++seed) {
    threads.emplace_back([&, random = std::minstd_rand(seed + 1)]() mutable {
      for (int i = 0; i < 15; ++i) {
        const char* view = kViews.at(random() % kViews.size());
        const int count = 1 + static_cast<int>(random() % Named(view).size());
        const GpuLease lease = Take(view, count, Wait).value();
        const std::vector<std::string> names =
            absl::StrSplit(lease.names(), ',');
        EXPECT_EQ(std::ssize(names), count);
        for (const std::string& name : names)
          EXPECT_EQ(++users.at(std::stoi(name)), 1);
        std::this_thread::yield();
        for (const std::string& name : names) --users.at(std::stoi(name));
      }
    });
  }
}

}  // namespace
}  // namespace lockstep::internal::inline runif
