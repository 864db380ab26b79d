#include "lockstep/internal/process/shm_ledger.h"

#include <fcntl.h>

#include <filesystem>
#include <string>

#include "gtest/gtest.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline process {
namespace {

TEST(ShmLedger, RemovesItsSegmentsAndNoOthersOfTheSameName) {
  const PrivateDir dir = PrivateDir::Make().value();
  const std::string prefix = "/" + dir.path().filename().native();
  const auto path = [&](const char* end) { return "/dev/shm" + prefix + end; };
  const auto create = [&](const char* end) {
    return Fd(open(path(end).c_str(), O_CREAT | O_EXCL | O_RDWR, 0600));
  };
  const Fd replaced = create("replaced");
  AddToShmLedger(dir.path(), prefix + "replaced", replaced.get());
  AddToShmLedger(dir.path(), prefix + " 1\n2", create(" 1\n2").get());
  std::filesystem::remove(path("replaced"));
  create("replaced");

  ClearShmLedger(dir.path());
  EXPECT_FALSE(std::filesystem::remove(path(" 1\n2")));
  EXPECT_TRUE(std::filesystem::remove(path("replaced")));
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

}  // namespace
}  // namespace lockstep::internal::inline process
