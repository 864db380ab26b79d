// Tests whose ranks misbehave as badly as they can, or run out of processes.
// They do not use LibTorch.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <new>
#include <random>
#include <string>

#include "absl/strings/match.h"
#include "lockstep/lockstep.h"

// The limit on processes does not apply to root, so $FORKS simulates it.
extern "C" pid_t fork() noexcept {
  static auto* const forks =
      new (mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE,
                MAP_SHARED | MAP_ANONYMOUS, -1, 0)) std::atomic<int>(0);
  if (const char* limit = std::getenv("FORKS");
      limit != nullptr && (*forks)++ >= std::stoi(limit)) {
    errno = EAGAIN;
    return -1;
  }
  return reinterpret_cast<pid_t (*)()>(dlsym(RTLD_NEXT, "fork"))();
}

namespace lockstep {
namespace {

[[noreturn]] void HangForEver() {
  while (true) pause();
}

void StartDaemon() {
  if (fork() != 0) return;
  setsid();
  HangForEver();
}

void CloseDescriptorsFrom(int first) {
  for (int fd = first; fd < 1024; ++fd) close(fd);
}

// Overwrites the memfd called `name` with noise, or else with zeros.
void Scribble(const std::string& name, bool noise) {
  std::ifstream maps("/proc/self/maps");
  std::mt19937 random(Seed());
  for (std::string line; std::getline(maps, line);) {
    if (!absl::StrContains(line, name)) continue;
    const uintptr_t start = std::stoull(line, nullptr, 16);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* const memory = reinterpret_cast<char*>(start);
    for (int i = 0; i < 1 << 16; ++i)
      memory[i] = noise ? static_cast<char>(random()) : '\0';
    return;
  }
  FAIL() << name << " is not mapped";
}

DIST_TEST(First, Passes, World(3)) {
  Sync();
  std::ofstream(SharedDir() / std::to_string(Rank())) << "x";
}

DIST_TEST(Hangs, WithADaemon, World(2)) {
  StartDaemon();
  Sync();
  if (Rank() == 0) std::printf("server %d hangs\n", getppid());
  HangForEver();
}

TEST(Hangs, InAPlainTest) {
  std::puts("the supervisor hangs");
  std::fflush(stdout);
  HangForEver();
}

DIST_TEST(Leaks, AChild, World(2)) {
  if (Rank() == 1 && fork() == 0) HangForEver();
}

DIST_TEST(Leaks, AProgramInItsOwnSession, World(2)) {
  if (Rank() == 1 && fork() == 0) {
    setsid();
    execl("/bin/sleep", "sleep", "1000", nullptr);
  }
}

DIST_TEST(Leaks, NotIfItWaits, World(2)) {
  if (fork() == 0) _exit(0);
  EXPECT_GT(wait(nullptr), 0);
}

DIST_TEST(Leaks, NotIfItIsKilled,
          World(2).Inject(Fault::Kill(1, AtPoint("end")))) {
  if (Rank() == 1) StartDaemon();
  FaultPoint("end");
}

DIST_TEST(Closes, AllDescriptors, World(2)) {
  if (Rank() == 1) CloseDescriptorsFrom(0);
}

DIST_TEST(Closes, InPlaceOfDying, World(2).ExpectDeath(1)) {
  if (Rank() == 1) CloseDescriptorsFrom(3);
}

DIST_TEST(Closes, AndReopensAndFails, World(2)) {
  if (Rank() == 0) return;
  CloseDescriptorsFrom(3);
  for (int i = 0; i < 100; ++i) open("/dev/null", O_RDWR);
  ADD_FAILURE();
}

DIST_TEST(Closes, AndHangs, World(2)) {
  if (Rank() == 0) return;
  CloseDescriptorsFrom(3);
  HangForEver();
}

DIST_TEST(Scribbles, NoiseOverTheCallTable, World(2)) {
  Scribble("call-table", true);
}
DIST_TEST(Scribbles, ZerosOverTheCallTable, World(2)) {
  Scribble("call-table", false);
}

DIST_TEST(Scribbles, OverTheJournal, World(2)) {
  Scribble("rank-journal", true);
  Sync();
  EXPECT_EQ(Rank(), 0);
}

// The pieces are 100 MB in all, and none is valid UTF-8.
constexpr int kPieces = 1000;
std::string Piece() { return std::string(100'000 - 4, '\xfe') + "]]>\n"; }

DIST_TEST(Floods, ItsOutput, World(1)) {
  for (int i = 0; i < kPieces; ++i) std::fputs(Piece().c_str(), stdout);
  FAIL();
}

DIST_TEST(Floods, ItsFailures, World(1)) {
  for (int i = 0; i < kPieces; ++i) ADD_FAILURE() << i << Piece();
}

DIST_TEST(Floods, ItsProperties, World(1)) {
  for (int i = 0; i <= kPieces; ++i)
    RecordProperty("key" + std::to_string(i), i);
}

DIST_TEST(Floods, TheDisk, World(2)) {
  std::ofstream file(SharedDir() / "filling", std::ios::app);
  for (int i = 0; i < kPieces && file.good(); ++i)
    file << Piece() << std::flush;
  std::puts("a line for the log");
  Sync();
  EXPECT_TRUE(file.good()) << "the disk is full";
}

DIST_TEST(Last, Passes, World(2)) { Sync(); }

}  // namespace
}  // namespace lockstep
