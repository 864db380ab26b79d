#include "lockstep/launch/internal/free_memory.h"

#include <fstream>
#include <string>

#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline launch {
namespace {

TEST(FreeMemory, IsTheLeastThatTheMachineAndEachGroupLeave) {
  const PrivateDir root = *PrivateDir::Make();
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  };
  EXPECT_EQ(FreeMemory(root.path()), std::nullopt);

  write("proc/meminfo",
        "MemTotal: 900 kB\nMemAvailable:  100 kB\nSwapFree: 10 kB\n");
  EXPECT_EQ(FreeMemory(root.path()), 110 * 1024);

  write("proc/self/cgroup", "1:cpu:/other\n0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/step/memory.swap.max", "0\n");
  EXPECT_EQ(FreeMemory(root.path()), 100 * 1024);

  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat",
        "shmem 1000\ninactive_file 200\nactive_file 30\n");
  EXPECT_EQ(FreeMemory(root.path()), 1230);
}

}  // namespace
}  // namespace lockstep::internal::inline launch
