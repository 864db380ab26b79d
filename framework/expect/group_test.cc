#include <dlfcn.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "ATen/ATen.h"
#include "ATen/Parallel.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/torch.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

// TCPStore asks for the name of each address. This keeps a name server out of
// it. NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getnameinfo(const sockaddr* address, socklen_t size, char* host,
                           socklen_t host_size, char* service,
                           socklen_t service_size, int flags) {
  const auto real =
      reinterpret_cast<decltype(&getnameinfo)>(dlsym(RTLD_NEXT, "getnameinfo"));
  return real(address, size, host, host_size, service, service_size,
              flags | NI_NUMERICHOST);
}

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

World Anywhere(int size) {
  return World(size).Backends(Backend::kGloo, Backend::kNccl,
                              Backend::kGlooOneGpu);
}

// Has a bit set for each member's rank in the world.
template <typename Group>
int64_t Members(const Group& group) {
  std::vector<at::Tensor> bits = {at::full(
      {1}, int64_t{1} << Rank(), at::dtype(at::kLong).device(Device()))};
  group->allreduce(bits)->wait();
  return bits[0].item<int64_t>();
}

DIST_TEST(Group, JoinsAllRanks, World(1, 2, 16)) {
  EXPECT_EQ(Group()->getRank(), Rank());
  EXPECT_EQ(Group()->getSize(), WorldSize());
  EXPECT_EQ(Members(Group()), (1 << WorldSize()) - 1);
}

DIST_TEST(Group, HasTheBackendAndDeviceOfItsCase, Anywhere(2)) {
  const std::string name =
      testing::UnitTest::GetInstance()->current_test_info()->name();
  const bool nccl = name.ends_with("/nccl");
  EXPECT_EQ(Group()->getBackendName(), nccl ? "nccl" : "gloo");
  EXPECT_EQ(Device(), name.ends_with("/gloo")
                          ? c10::Device(c10::kCPU)
                          : c10::Device(c10::kCUDA, nccl && Rank() == 1));
  EXPECT_EQ(Members(Group()), 0b11);
}

DIST_TEST(Group, SpansAllGpus, World::AllGpus()) {
  EXPECT_EQ(WorldSize(), ThisMachine().gpus);
  EXPECT_EQ(Members(Group()), (1 << WorldSize()) - 1);
}

DIST_TEST(Group, StaysOpenForAPeerThatIsStillAtWork, World(2)) {
  std::vector<at::Tensor> large = {at::full({1 << 22}, Rank())};
  if (Rank() == 0) {
    Group()->send(large, 1, 0)->wait();
  } else {
    Group()->recv(large, 0, 0)->wait();
    EXPECT_THAT(large[0], TensorEq(at::full({1 << 22}, 0)));
  }
}

DIST_TEST(NewGroup, JoinsOnlyItsRanks, Anywhere(3)) {
  const auto outer = NewGroup({2, 0});
  const auto upper = NewGroup({1, 2});
  const auto again = NewGroup({0, 2});
  ASSERT_EQ(outer == nullptr, Rank() == 1);
  ASSERT_EQ(upper == nullptr, Rank() == 0);
  if (outer) {
    EXPECT_EQ(outer->getRank(), Rank() / 2);
    EXPECT_EQ(Members(outer), 0b101);
    EXPECT_EQ(Members(again), 0b101);
  }
  if (upper) {
    EXPECT_EQ(Members(upper), 0b110);
  }
}

DIST_TEST(NewGroup, RefusesRanksThatMakeNoSense, World(2).NoGroup()) {
  for (const auto& ranks : {std::vector<int>{}, {-1}, {0, 2}, {1, 1}}) {
    EXPECT_THAT([&] { NewGroup(ranks); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("from 0 to 1")));
  }
  EXPECT_EQ(Members(NewGroup({0, 1})), 0b11);
}

DIST_TEST(NewGroup, ClosesThoseThatAllMembersHaveDropped, World(3)) {
  auto kept = NewGroup({0, 1});
  auto kept_by_one = NewGroup({0, 1, 2});
  if (Rank() != 1) kept_by_one.reset();
  const auto open_after = [](int groups) {
    for (int i = 0; i < groups; ++i)
      EXPECT_EQ(Members(NewGroup({0, 1, 2})), 0b111);
    return internal::ThreadCount();
  };
  const int threads = open_after(3);
  // A thread that has been joined may be listed for another moment.
  EXPECT_LT(open_after(20), threads + 10);
  if (kept) {
    EXPECT_EQ(Members(kept), 0b11);
  }
}

// On LibTorch's own Gloo, this corrupts the heap within seconds.
DIST_TEST(Group, TakesCallsWithLongNamesSideBySide, World(1)) {
  const auto backend = Unwrap(Group()->getDefaultBackend());
  for (int round = 0; round < 500; ++round) {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    std::vector<std::vector<at::Tensor>> outputs;
    for (int i = 0; i < 64; ++i) {
      std::vector<at::Tensor> inputs = {at::full({1}, i)};
      outputs = {{at::zeros_like(inputs[0])}};
      works.push_back(backend->allgather_coalesced(outputs, inputs));
    }
    for (const auto& work : works) work->wait();
    ASSERT_EQ(outputs[0][0].item<int>(), 63);
    ASSERT_EQ(works[0]->retrieveOpType(), c10d::OpType::ALLGATHER);
  }
}

DIST_TEST(NoGroup, IsOneThreadWithoutAGroup, World(1).NoGroup()) {
  at::ones({256, 256}).mm(at::ones({256, 256})).exp();
  EXPECT_EQ(internal::ThreadCount(), 1);
  EXPECT_THAT(Group, ThrowsMessage<std::logic_error>(HasSubstr("NoGroup()")));
}

DIST_TEST(Threads, AreOneAlsoInANewThread, World(2)) {
  EXPECT_EQ(at::get_num_threads(), 1);
  std::thread([] { EXPECT_EQ(at::get_num_threads(), 1); }).join();
}

// A fork of a process that has used OpenMP would hang in its own first use.
TEST(Threads, MayBeUsedByAPlainTestFirst) {
  EXPECT_EQ(at::ones({1 << 20}).sum().item<float>(), 1 << 20);
}

DIST_TEST(Threads, AreMoreOnRequest, World(1).NoGroup().Threads(2)) {
  EXPECT_EQ(at::get_num_threads(), 2);
  EXPECT_EQ(at::ones({1 << 20}).sum().item<float>(), 1 << 20);
}

DIST_TEST(Seed, StartsTheGeneratorOfRankZeroAndNoOthers, Anywhere(3)) {
  const at::Tensor first = at::rand({4}, Device());
  EXPECT_DISTINCT(first);
  EXPECT_REPLICATED(Seed());
  at::manual_seed(Seed());
  EXPECT_EQ(first.equal(at::rand({4}, Device())), Rank() == 0);
}

DIST_TEST(Seed, StartsThoseOfAllRanksOnRequest, Anywhere(2).SameSeed()) {
  const at::Tensor first = at::rand({4}, Device());
  at::manual_seed(Seed());
  EXPECT_THAT(first, TensorEq(at::rand({4}, Device())));
}

DIST_TEST(Seed, IsMentionedWhereRanksThatFailedDrewWithoutOne,
          World(2).FailsWith(FailureKind::kReplicaDrift,
                             {"drew from unseeded generators", "SameSeed()"})) {
  EXPECT_REPLICATED(at::randperm(100));
}

DIST_TEST(Store, StartsEmptyAndWakesItsReaders, World(3)) {
  // A FileStore counts a key of its own.
  c10d::FileStore empty(SharedDir() / std::to_string(Rank()), 1);
  EXPECT_EQ(Store()->getNumKeys(), empty.getNumKeys());
  Sync();
  if (Rank() > 0) Store()->get(std::to_string(Rank() - 1));
  EXPECT_EQ(Store()->add("turn", 1), Rank() + 1);
  Store()->set(std::to_string(Rank()), "done");
  EXPECT_THAT([] { Store()->wait({"never"}, std::chrono::milliseconds(2)); },
              ThrowsMessage<c10::DistStoreError>(HasSubstr("keys: never")));
}

int Variable(const char* name) { return std::stoi(std::getenv(name)); }

// As code does that knows nothing of Lockstep.
c10::intrusive_ptr<c10d::Backend> ConnectByVariables(
    const c10::intrusive_ptr<c10d::Store>& store) {
  auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(
      std::getenv("GLOO_SOCKET_IFNAME")));
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, Variable("RANK"), Variable("WORLD_SIZE"), options);
}

// Left alone, a TCPStore listens on every interface.
int ListenOnLoopback(uint16_t port) {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(port),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(
      bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
      0);
  EXPECT_EQ(listen(fd, WorldSize()), 0);
  return fd;
}

DIST_TEST(OwnConnection, ThroughMasterPort, World(3).NoGroup()) {
  c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(Variable("MASTER_PORT")),
      .isServer = Variable("RANK") == 0,
      .numWorkers = Variable("WORLD_SIZE")};
  if (options.isServer) options.masterListenFd = ListenOnLoopback(options.port);
  Sync();
  const auto backend = ConnectByVariables(
      c10::make_intrusive<c10d::TCPStore>(std::getenv("MASTER_ADDR"), options));
  EXPECT_EQ(Members(backend), 0b111);
  Sync();
}

DIST_TEST(OwnConnection, ThroughOurStoreBesideOurGroup, World(2)) {
  const auto backend = ConnectByVariables(Store());
  EXPECT_EQ(Members(backend), 0b11);
  EXPECT_EQ(Members(Group()), 0b11);
}

TEST(ThisMachine, KnowsThisLibTorch) {
  for (const Requirement& each :
       {MinLibTorch("2.10"), LibTorchBelow("3"), BuiltWith(Feature::kGloo),
        BuiltWith(Feature::kDistributed)}) {
    EXPECT_EQ(each(ThisMachine()), std::nullopt);
  }
}

}  // namespace
}  // namespace lockstep
