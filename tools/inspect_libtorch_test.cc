// inspect_libtorch.sh, on folders that have only what it looks for. Every build
// runs it on a real LibTorch.

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;

constexpr char kGloo[] = "_ZN4c10d16ProcessGroupGloo7barrierE";
constexpr char kNewHeader[] = "include/torch/headeronly/version.h";

class Inspect : public testing::Test {
 protected:
  Inspect() {
    SetVersion(kNewHeader, 2, 10);
    Write("lib/libtorch_cpu.so", kGloo);
  }

  void Write(const std::string& name, const std::string& text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  void SetVersion(const std::string& header, int major, int minor) const {
    Write(header, absl::StrCat("#define TORCH_VERSION_MAJOR ", major,
                               "\n#define TORCH_VERSION_MINOR ", minor,
                               "\n#define TORCH_VERSION_PATCH 1\n"));
  }

  static Outcome At(const fs::path& folder) {
    return RunProgram(fs::absolute("third_party/inspect_libtorch.sh"), {folder},
                      {{"PATH", "/usr/bin:/bin"}});
  }

  void ExpectRefusal(const std::string& words) const {
    const Outcome outcome = At(root_);
    EXPECT_THAT(outcome, AllOf(Exited(1), Says(root_), Says(words)));
    EXPECT_EQ(outcome.Count("\n"), 1) << outcome.output;
  }

  const internal::PrivateDir dir_ = NewDir();
  const fs::path root_ = fs::canonical(dir_.path()) / "my torch";
};

TEST_F(Inspect, NamesTheMacrosOfWhatWasBuilt) {
  const std::string least =
      root_.string() + "\n2.10.1\nUSE_DISTRIBUTED\nUSE_C10D_GLOO\n";
  EXPECT_EQ(At(root_).output, least);
  Write("lib/libtorch_cuda.so", "");
  EXPECT_EQ(At(root_).output, least + "LOCKSTEP_TORCH_HAS_CUDA\n");
  Write("lib/libtorch_cuda.so", "_ZN4c10d16ProcessGroupNCCL");
  Write("lib/libtorch_cpu.so",
        absl::StrCat(kGloo, "_ZN5torch11distributed3rpc15TensorPipeAgent"));
  EXPECT_EQ(At(root_).output, least +
                                  "USE_RPC\nUSE_TENSORPIPE\nUSE_C10D_NCCL\n"
                                  "LOCKSTEP_TORCH_HAS_CUDA\n");
}

TEST_F(Inspect, FollowsTheLinksOfCondasPythonPackage) {
  const fs::path package = root_ / "lib/python/torch";
  fs::create_directories(package / "lib");
  fs::create_symlink("../../../libtorch_cpu.so",
                     package / "lib/libtorch_cpu.so");
  EXPECT_THAT(At(package), AllOf(Exited(0), Says(root_.string() + "\n2.10")));
}

TEST_F(Inspect, ComparesVersionsAsNumbers) {
  SetVersion(kNewHeader, 3, 0);
  EXPECT_THAT(At(root_), Exited(0));
  fs::remove(root_ / kNewHeader);
  SetVersion("include/torch/csrc/api/include/torch/version.h", 2, 9);
  ExpectRefusal("is 2.9, and Lockstep needs 2.10 or later.");
}

TEST_F(Inspect, RefusesTheOldStringAbi) {
  Write("lib/libtorch_cpu.so",
        absl::StrCat(kGloo, "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"));
  ExpectRefusal("has the old string ABI");
}

TEST_F(Inspect, RefusesABuildWithoutGloo) {
  Write("lib/libtorch_cpu.so", "_ZN4c10d12ProcessGroup");
  ExpectRefusal("was built without Gloo");
}

TEST_F(Inspect, RefusesWhatIsNoLibTorch) {
  fs::remove(root_ / "lib/libtorch_cpu.so");
  ExpectRefusal("has no lib/libtorch_cpu.so");
  fs::remove(root_ / kNewHeader);
  ExpectRefusal("has no LibTorch headers");
}

}  // namespace
}  // namespace lockstep::e2e
