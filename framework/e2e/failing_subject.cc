// Tests that fail on purpose, each in its own way. They do not use LibTorch.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

#include "lockstep/lockstep.h"

namespace {

using lockstep::Rank;
using lockstep::Sync;
using lockstep::World;

// The timeout is long enough to reach the place where the test hangs, even on a
// busy machine.
World WithShortTimeout(int size) {
  return World(size).Timeout(absl::Seconds(1));
}

[[noreturn]] void HangForEver() {
  while (true) pause();
}

void WriteThroughNull() {
  int* volatile pointer = nullptr;
  *pointer = 1;
}

struct MockMeter {
  MOCK_METHOD(void, Tick, ());
};

// This is defined above the first test, so it is destroyed after GoogleTest's
// own state.
MockMeter global_meter;
std::unique_ptr<MockMeter> global_owner;

DIST_TEST(Assertion, OnOneRank, World(3)) { EXPECT_NE(Rank(), 1) << "odd one"; }

DIST_TEST(Assertion, SameOnMany, World(4)) {
  EXPECT_TRUE(Rank() == 1) << "the same words";
  Sync();
}

DIST_TEST(Assertion, DifferentValues, World(2)) {
  EXPECT_EQ(Rank(), 7);
  Sync();
}

DIST_TEST(Assertion, FirstOnTop, World(2)) {
  EXPECT_NE(Rank(), 1) << "first";
  Sync();
  EXPECT_NE(Rank(), 0) << "second";
  Sync();
}

DIST_TEST(Assertion, PeersAtBarrier, World(3)) {
  ASSERT_NE(Rank(), 1);
  Sync();
}

DIST_TEST(Assertion, PeerHangs, World(2)) {
  if (Rank() == 0) std::signal(SIGTERM, SIG_IGN);
  Sync();
  ASSERT_NE(Rank(), 1);
  HangForEver();
}

DIST_TEST(Assertion, InThread, World(2)) {
  std::thread([] {
    SCOPED_TRACE("in the helper");
    EXPECT_EQ(Rank(), 0);
  }).join();
}

DIST_TEST(Assertion, InChildProcess, World(1)) {
  if (fork() == 0) {
    ADD_FAILURE() << "from the child";
    return;
  }
  wait(nullptr);
}

DIST_TEST(Assertion, AfterTheVerdict, World(2)) {
  if (Rank() == 1) std::atexit([] { ADD_FAILURE() << "too late"; });
}

DIST_TEST(Assertion, LongMessage, World(2)) {
  ADD_FAILURE() << "start" << std::string(5'000'000, 'x') << "finish";
  Sync();
}

DIST_TEST(Assertion, VeryMany, World(1)) {
  for (int i = 0; i < 5000; ++i) EXPECT_EQ(i, -1);
  throw std::runtime_error("the last straw");
}

DIST_TEST(Assertion, OddBytes, World(1)) {
  const std::string bytes("]]> <a>&\"\xff\xc3\x01\0 \xc3\xa9", 16);
  std::cout << bytes;
  RecordProperty("bytes", bytes);
  ADD_FAILURE() << bytes;
}

DIST_TEST(Mock, Unmet, World(2)) {
  MockMeter meter;
  EXPECT_CALL(meter, Tick);
  if (Rank() == 0) meter.Tick();
}

DIST_TEST(Mock, UnmetAndLeaked, World(2)) {
  if (Rank() == 0) return;
  static auto* const meter = new MockMeter;
  EXPECT_CALL(*meter, Tick);
}

DIST_TEST(Mock, UnmetAndAllowedToLeak, World(1)) {
  static auto* const meter = new MockMeter;
  EXPECT_CALL(*meter, Tick);
  testing::Mock::AllowLeak(meter);
}

DIST_TEST(Mock, GlobalUnmet, World(1)) { EXPECT_CALL(global_meter, Tick); }

DIST_TEST(Mock, GlobalUnmetAndAllowedToLeak, World(1)) {
  EXPECT_CALL(global_meter, Tick);
  testing::Mock::AllowLeak(&global_meter);
}

DIST_TEST(Mock, UnmetAndOwnedByAGlobal, World(1)) {
  global_owner = std::make_unique<MockMeter>();
  EXPECT_CALL(*global_owner, Tick);
}

DIST_TEST(Mock, MetAndOwnedByItself, World(1)) {
  const auto meter = std::make_shared<MockMeter>();
  EXPECT_CALL(*meter, Tick).WillRepeatedly([meter] {});
  meter->Tick();
}

DIST_TEST(Mock, GlobalMet, World(1)) {
  EXPECT_CALL(global_meter, Tick);
  global_meter.Tick();
}

void ThrowFromHelper() { throw std::out_of_range("no such shard"); }

DIST_TEST(Exception, FromBody, World(2)) {
  if (Rank() == 1) ThrowFromHelper();
  Sync();
}

DIST_TEST(Exception, UnwindingBlocks, World(2)) {
  if (Rank() == 0) HangForEver();
  const std::jthread never_joined(HangForEver);
  ThrowFromHelper();
}

DIST_TEST(Exception, CaughtByTheTest, World(1)) {
  EXPECT_THROW(ThrowFromHelper(), std::out_of_range);
}

struct Padding {
  virtual ~Padding() = default;
};
struct SecondBase : Padding, std::runtime_error {
  SecondBase() : std::runtime_error("outer words") {}
};

DIST_TEST(Exception, OddKinds, World(3)) {
  if (Rank() == 0) throw "plain words";
  if (Rank() == 1) throw std::string("string words");
  try {
    ThrowFromHelper();
  } catch (...) {
    std::throw_with_nested(SecondBase());
  }
}

DIST_TEST(Exception, NotStandard, World(1)) { throw 42; }

DIST_TEST(Exception, InThread, World(1)) {
  std::thread(ThrowFromHelper).join();
}

// Throws or hangs in the step that $MISBEHAVE names, as "<step> <throw|hang>".
class Fixture : public testing::Test {
 public:
  static void SetUpTestSuite() { Step("SetUpTestSuite"); }
  static void TearDownTestSuite() { Step("TearDownTestSuite"); }

 protected:
  Fixture() { Step("constructor"); }
  void SetUp() override { Step("SetUp"); }
  void TearDown() override { Step("TearDown"); }

  static void Step(const std::string& name) {
    const char* order = std::getenv("MISBEHAVE");
    if (order == nullptr || Rank() != 1) return;
    if (order == name + " throw") throw std::runtime_error("as ordered");
    if (order == name + " hang") HangForEver();
  }
};

DIST_TEST_F(Fixture, Misbehaves, WithShortTimeout(2)) { Step("body"); }

class BarrierInTearDown : public testing::Test {
  void TearDown() override { Sync(); }
};

DIST_TEST_F(BarrierInTearDown, AfterFailure, World(2)) {
  ASSERT_NE(Rank(), 1);
  Sync();
  ADD_FAILURE() << "passed a barrier that rank 1 never reached";
}

DIST_TEST(Crash, NullPointer, World(2)) {
  std::printf("last words of %d", Rank());
  Sync();
  if (Rank() == 1) WriteThroughNull();
  Sync();
}

int Recurse(int depth) {
  volatile char room[512] = {};
  return depth < 0 ? 0 : Recurse(depth + 1) + room[0];
}

DIST_TEST(Crash, StackOverflow, World(1)) { Recurse(0); }

DIST_TEST(Crash, Killed, World(2)) {
  if (Rank() == 1) raise(SIGKILL);
  HangForEver();
}

DIST_TEST(Crash, AfterTheVerdict, World(2)) {
  if (Rank() == 1) std::atexit(WriteThroughNull);
}

// Touching this page faults until the program's own handler makes it
// accessible.
char* const kGuardedPage = static_cast<char*>(
    mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
std::atomic<bool> own_handler_runs = false;

// If $OWN_HANDLER is set, a SIGSEGV handler is installed before Lockstep's. The
// value, "hangs" or "returns", says what it does for a fault outside that page.
const bool kHasOwnHandler = [] {
  if (std::getenv("OWN_HANDLER") == nullptr) return false;
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int /*signal*/, siginfo_t* info, void* /*unused*/) {
    own_handler_runs = true;
    own_handler_runs.notify_all();
    if (info->si_addr == kGuardedPage) {
      mprotect(kGuardedPage, 1, PROT_WRITE);
    } else if (std::getenv("OWN_HANDLER") == std::string("hangs")) {
      HangForEver();
    }
    static int calls = 0;
    if (++calls == 2000) std::puts("going in circles");
  };
  return sigaction(SIGSEGV, &action, nullptr) == 0;
}();

DIST_TEST(Crash, InAThreadAsTheRankFinishes, World(1)) {
  ASSERT_TRUE(kHasOwnHandler);
  std::thread(WriteThroughNull).detach();
  own_handler_runs.wait(false);
}

DIST_TEST(Crash, MendedByOwnHandler, World(1)) {
  *static_cast<volatile char*>(kGuardedPage) = 1;
  EXPECT_TRUE(own_handler_runs);
}

DIST_TEST(Crash, AfterOneWasMended, World(1)) {
  *static_cast<volatile char*>(kGuardedPage) = 1;
  WriteThroughNull();
}

DIST_TEST(Exit, WithZero, World(2)) {
  if (Rank() == 1) std::exit(0);
}

DIST_TEST(Exit, AllQuietly, World(2)) { _exit(0); }

DIST_TEST(Exit, WithThreeAfterTheVerdict, World(1)) {
  std::atexit([] { _exit(3); });
}

DIST_TEST(Exit, WhileAChildGoesOn, World(1)) {
  if (fork() == 0) return;
  wait(nullptr);
  _exit(0);
}

DIST_TEST(Exit, ClosesItsDescriptors, World(1)) {
  for (int fd = 3; fd < 1024; ++fd) close(fd);
}

// Spawned ranks of this test die before main().
const bool kAliveAtStart = [] {
  if (std::getenv("DIE_AT_START") != nullptr) _exit(0);
  if (std::getenv("HANG_AT_START") != nullptr) HangForEver();
  return true;
}();

DIST_TEST(Exit, BeforeMain, World(2).Spawn().Env("DIE_AT_START", "1")) {
  EXPECT_TRUE(kAliveAtStart);
}

DIST_TEST(Timeout, BeforeMain,
          WithShortTimeout(1).Spawn().Env("HANG_AT_START", "1")) {}

DIST_TEST(Timeout, OneLate, WithShortTimeout(3)) {
  const lockstep::Allow allow(lockstep::FailureKind::kDeadlock);
  if (Rank() == 1) HangForEver();
  if (Rank() == 2) Sync();
}

DIST_TEST(Deadlock, AtSync, World(3)) {
  if (Rank() != 1) Sync();
}

World ToThrow() {
  return World(2).FailsWith(lockstep::FailureKind::kException,
                            {"no such shard"});
}

DIST_TEST(Expected, AndSo, ToThrow()) { ThrowFromHelper(); }
DIST_TEST(Expected, ButPasses, ToThrow()) {}
DIST_TEST(Expected, ButSkips, ToThrow()) { GTEST_SKIP(); }
DIST_TEST(Expected, ButInOtherWords, ToThrow()) {
  std::puts("no such shard");
  throw std::runtime_error("no such rank");
}
DIST_TEST(Expected, AndAnotherCause, ToThrow()) {
  EXPECT_EQ(Rank(), 0);
  ThrowFromHelper();
}

DIST_TEST(Timeout, OutlivesSigterm, WithShortTimeout(1)) {
  std::signal(SIGTERM, [](int /*signal*/) { std::puts("got SIGTERM"); });
  HangForEver();
}

DIST_TEST(Timeout, Frozen, WithShortTimeout(1)) { raise(SIGSTOP); }

DIST_TEST(Timeout, AtExit, WithShortTimeout(1)) { std::atexit(HangForEver); }

DIST_TEST(Timeout, AfterAFailure, WithShortTimeout(1)) {
  ADD_FAILURE();
  HangForEver();
}

DIST_TEST(Timeout, Default, World(2)) {
  Sync();
  std::printf("hanging %d\n", Rank());
  HangForEver();
}

DIST_TEST(Skip, All, World(2)) { GTEST_SKIP() << "not today"; }

DIST_TEST(Skip, One, World(3)) {
  if (Rank() == 1) GTEST_SKIP() << "only me";
}

DIST_TEST(Skip, OneWhilePeerWaits, World(2)) {
  if (Rank() == 1) GTEST_SKIP();
  Sync();
}

DIST_TEST(Skip, OneAndOneFails, World(2)) {
  if (Rank() == 0) GTEST_SKIP();
  FAIL() << "a real fault";
}

DIST_TEST(Leftovers, Daemon, World(2)) {
  std::filesystem::create_directories(lockstep::SharedDir() / "a/b");
  Sync();
  chmod((lockstep::SharedDir() / "a").c_str(), 0);
  if (fork() == 0) {
    setsid();
    fork();
    HangForEver();
  }
}

// Opens the POSIX shared memory that $SEGMENT names.
void OpenSegment() {
  ASSERT_GE(shm_open(std::getenv("SEGMENT"), O_CREAT | O_RDWR, 0600), 0);
  Sync();
}

DIST_TEST(Leftovers, SharedMemory, World(2)) {
  OpenSegment();
  raise(SIGKILL);
}

DIST_TEST(Leftovers, SharedMemoryInUse, World(1)) {
  OpenSegment();
  std::puts("in use");
  HangForEver();
}

DIST_TEST(Leftovers, KillsTheForkServer, World(1)) {
  kill(getppid(), SIGKILL);
  HangForEver();
}

DIST_TEST(Output, Flood, World(2)) {
  for (int i = 0; i < 100'000; ++i) std::printf("%d says %d\n", Rank(), i);
  Sync();
  EXPECT_EQ(Rank(), 0);
}

DIST_TEST(Output, Quiet, World(2)) {
  std::cout << "out " << Rank() << '\n';
  std::cerr << "err " << Rank();
}

class Threadsafe : public testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

DIST_TEST_F(Threadsafe, FromSetUp, World(2)) {
  const int rank = Rank();
  EXPECT_DEATH(std::abort(), "");
  EXPECT_DEATH(std::cerr << rank, "") << "it lived";
}

DIST_TEST_F(Threadsafe, FromTheBody, World(2)) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const int rank = Rank();
  EXPECT_DEATH(std::cerr << rank, "");
}

TEST(Plain, WaitsForAllItsChildren) {
  if (fork() == 0) _exit(0);
  int children = 0;
  while (wait(nullptr) > 0) ++children;
  EXPECT_EQ(children, 1);
}

DIST_TEST(Last, Passes, World(2)) { Sync(); }

}  // namespace
