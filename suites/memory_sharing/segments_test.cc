// How much shared memory a launch takes, and for how long.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "suites/models/launches.h"
#include "torch/nn/module.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Lt;
using ::testing::Not;
using ::testing::ThrowsMessage;

constexpr int64_t kMiB = 1 << 20;
constexpr std::string_view kSegment = "/memfd:lockstep";

// The number after `name` in a file of /proc/self.
int64_t ProcValue(const std::string& file, const std::string& name) {
  std::ifstream words("/proc/self/" + file);
  std::string word;
  while (words >> word && word != name) {
  }
  int64_t value = -1;
  EXPECT_TRUE(words >> value) << name;
  return value;
}

int64_t PrivateBytes() { return ProcValue("status", "RssAnon:") * 1024; }
int64_t BytesWritten() { return ProcValue("io", "wchar:"); }

// Returns the process's descriptors and mappings of shared segments.
std::vector<std::string> SegmentsOf(const fs::path& process) {
  std::vector<std::string> found;
  std::ifstream maps(process / "maps");
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, kSegment)) found.push_back(line);
  }
  std::error_code error;
  for (const fs::path& fd : fs::directory_iterator(process / "fd", error)) {
    if (fs::read_symlink(fd, error).native().starts_with(kSegment))
      found.push_back(fd);
  }
  return found;
}

// Returns the segments of a process and of all its descendants.
std::vector<std::string> AllSegments(
    const std::string& pid = std::to_string(getpid())) {
  std::vector<std::string> found = SegmentsOf("/proc/" + pid);
  std::ifstream children("/proc/" + pid + "/task/" + pid + "/children");
  for (std::string child; children >> child;) {
    for (const std::string& segment : AllSegments(child))
      found.push_back(segment);
  }
  return found;
}

// Whether the tensor is in a memfd segment. Such a segment has no name, so it
// cannot outlive the processes that hold it.
bool IsNameless(const at::Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  for (const std::string& line : SegmentsOf("/proc/self")) {
    if (line.starts_with('/')) continue;
    size_t dash;
    const uintptr_t start = std::stoull(line, &dash, 16);
    if (start <= address &&
        address < std::stoull(line.substr(dash + 1), nullptr, 16))
      return true;
  }
  return false;
}

class Segments : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(Segments);

// Reads every page. Returns how much private memory the process has then.
int64_t ReadAll(const Worker& /*worker*/, const at::Tensor& tensor) {
  EXPECT_EQ(tensor.view({-1, 512}).select(1, 0).sum().item<int64_t>(),
            3 * tensor.numel() / 512);
  EXPECT_LT(BytesWritten(), kMiB);
  return PrivateBytes();
}

TEST_P(Segments, AGibibyteIsCopiedOnceForFourRanks) {
  const at::Tensor tensor = at::full({128 * kMiB}, 3, at::kLong);
  const int64_t before = BytesWritten();
  EXPECT_THAT(On(4).Run(ReadAll, tensor), Each(Lt(400 * kMiB)));
  EXPECT_LT(PrivateBytes(), 400 * kMiB);

  // The tensor is not copied again for a later launch, or when it is returned.
  const void* address = tensor.data_ptr();
  const auto back =
      On(2).Run([](const Worker&, at::Tensor own) { return own; }, tensor);
  EXPECT_EQ(tensor.data_ptr(), address);
  back[1][5] = 9;
  EXPECT_EQ(tensor[5].item<int>(), 9);
  EXPECT_EQ((BytesWritten() - before) / kMiB, 1024);
}

TEST_P(Segments, AModuleIsCopiedOnceForFourRanks) {
  const auto module = FromFactory([] {
    auto made = std::make_shared<torch::nn::Module>();
    made->register_buffer("table", at::empty({64 * kMiB}, at::kLong));
    return made;
  });
  module->buffers()[0].fill_(3);
  const int64_t before = BytesWritten();
  const int64_t inherited = GetParam() == StartMethod::kFork ? 512 * kMiB : 0;
  EXPECT_THAT(
      On(4).Run(
          [](const Worker& worker, const Portable<torch::nn::Module>& own) {
            return ReadAll(worker, own->buffers()[0]);
          },
          module),
      Each(Lt(inherited + 400 * kMiB)));
  EXPECT_EQ((BytesWritten() - before) / kMiB, 512);
}

TEST_P(Segments, ThousandsOfTensorsTakeFewDescriptors) {
  std::vector<at::Tensor> tensors(3000);
  for (int i = 0; i < 3000; ++i) tensors[i] = at::full({2}, i);
  On(2).Run(
      [](const Worker& worker, const std::vector<at::Tensor>& own) {
        for (const at::Tensor& tensor : own) tensor[worker.rank()] += 1;
      },
      tensors);
  EXPECT_THAT(at::stack(tensors),
              TensorEq(at::arange(1, 3001).view({-1, 1}).expand({-1, 2})));
  EXPECT_EQ(AllSegments().size(), 2);
}

TEST_P(Segments, TensorsOfManyEarlierLaunchesTravelTogether) {
  std::vector<at::Tensor> tensors;
  const auto sum = [](const Worker&, const std::vector<at::Tensor>& own) {
    return at::stack(own).sum().item<int>();
  };
  for (int i = 1; i <= 50; ++i) {
    tensors.push_back(at::full({1}, i));
    Launcher({.start = StartMethod::kForkServer}).Run(sum, tensors);
  }
  // The limit is lower than the number of descriptors in transit to the
  // workers.
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = 128;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  EXPECT_THAT(On(4).Run(sum, tensors), Each(1275));
}

TEST_P(Segments, EndWithTheirTensors) {
  EXPECT_THAT(AllSegments(), IsEmpty());
  {
    const at::Tensor tensor = at::ones({kMiB});
    const auto results = On(2).Run(
        [](const Worker&, const at::Tensor& own) { return own * 2; }, tensor);
    EXPECT_TRUE(IsNameless(tensor));
    EXPECT_FALSE(IsShared(results[0]));
    EXPECT_THAT(AllSegments(), Not(IsEmpty()));
  }
  EXPECT_THAT(AllSegments(), IsEmpty());
}

TEST_P(Segments, EndWhenWorkersAreKilled) {
  EXPECT_THROW(On(2).Run(
                   [](const Worker& worker, const at::Tensor& own) {
                     EXPECT_TRUE(IsNameless(own));
                     worker.rank() == 0 ? raise(SIGKILL) : pause();
                   },
                   at::ones({kMiB})),
               LaunchError);
  EXPECT_THAT(AllSegments(), IsEmpty());
}

TEST_P(Segments, EndWhenTheParentIsKilled) {
  // This process adopts the orphans, so that it can wait for them to exit.
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  const pid_t parent = fork();
  if (parent == 0) {
    On(2).Run(
        [](const Worker& worker, const at::Tensor& own, pid_t victim) {
          if (!IsNameless(own)) return;
          Barrier(worker);
          if (worker.rank() == 0) kill(victim, SIGKILL);
          pause();
        },
        at::ones({kMiB}), getpid());
    _exit(0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(parent, &status, 0), parent);
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
  // This loop never ends if any process survives with the segment.
  while (wait(nullptr) > 0) {
  }
}

TEST_P(Segments, RunningOutIsAnErrorThatLosesNothing) {
  const auto launch = [](const at::Tensor& tensor) {
    On(2).Run([](const Worker&, const at::Tensor&) {}, tensor);
  };
  // This is more memory than any machine has. Its pages are never allocated.
  constexpr int64_t kHuge = int64_t{1} << 45;
  void* pages = mmap(nullptr, kHuge, PROT_READ,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(pages, MAP_FAILED);
  EXPECT_THAT(
      [&] { launch(at::from_blob(pages, {kHuge}, at::kByte)); },
      ThrowsMessage<std::runtime_error>(HasSubstr(
          "out of shared memory: 35184372088832 bytes are needed, but only")));

  const rlimit limit = {kMiB, kMiB};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  const at::Tensor tensor = at::arange(kMiB);
  EXPECT_THAT([&] { launch(tensor); },
              ThrowsMessage<std::runtime_error>(HasSubstr("ulimit -f")));
  EXPECT_THAT(tensor, TensorEq(at::arange(kMiB)));
  EXPECT_THAT(
      [] { On(1).Run([](const Worker&) { return at::ones({kMiB}); }); },
      ThrowsMessage<LaunchError>(
          AllOf(HasSubstr("rank 0 threw"), HasSubstr("out of shared memory"))));
  launch(at::ones(4));
}

}  // namespace
}  // namespace lockstep
