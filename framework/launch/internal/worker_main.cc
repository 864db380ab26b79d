#include "lockstep/launch/internal/worker_main.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "ATen/Parallel.h"
#include "absl/strings/str_cat.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "lockstep/check/internal/rank/finish.h"
#include "lockstep/groups/internal/connect/membership.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "lockstep/launch/internal/segment_list.h"
#include "lockstep/launch/internal/worker_link.h"
#include "lockstep/runif/internal/gpu_probe.h"

namespace lockstep::internal::inline launch {
namespace {

int depth = 0;

Cluster PlaceOf(const LaunchOptions& options, int local_rank) {
  Cluster place = options.nodes;
  place.kind = ClusterKind::kTorchrun;
  place.rank = options.nodes.rank * options.ranks + local_rank;
  place.world_size = options.nodes.world_size * options.ranks;
  place.local_rank = local_rank;
  place.local_world_size = options.ranks;
  place.node_rank = options.nodes.rank;
  place.nodes = options.nodes.world_size;
  place.launcher_hosts_store = options.nodes.world_size > 1;
  return place;
}

// The parent's variables, and those that torchrun would set.
void EnterEnvironment(const Order& order, const Cluster& place) {
  EnvironmentVariables wanted = order.variables;
  const std::pair<const char*, int> numbers[] = {
      {"RANK", place.rank},
      {"WORLD_SIZE", place.world_size},
      {"LOCAL_RANK", place.local_rank},
      {"LOCAL_WORLD_SIZE", *place.local_world_size},
      {"GROUP_RANK", *place.node_rank},
      {"GROUP_WORLD_SIZE", *place.nodes},
      {"MASTER_PORT", place.master_port},
      {"OMP_NUM_THREADS", order.options.threads}};
  for (const auto& [name, value] : numbers) wanted[name] = absl::StrCat(value);
  wanted["MASTER_ADDR"] = place.master_address;
  wanted["TORCHELASTIC_USE_AGENT_STORE"] =
      place.launcher_hosts_store ? "True" : "False";

  for (const auto& [name, value] : ProcessVariables()) {
    if (!wanted.contains(name)) unsetenv(name.c_str());
  }
  for (const auto& [name, value] : wanted)
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
  if (!order.working_dir.empty())
    std::filesystem::current_path(order.working_dir);
}

void Work(WorkerLink& link) {
  auto [local_rank, segment_list] = link.AwaitOrder();
  const auto order = Decode<Order>(Unpack(std::move(segment_list)));
  const LaunchOptions& options = order.options;
  const Cluster place = PlaceOf(options, local_rank);
  depth = order.depth;
  GuardedDir() = order.dir;
  if (options.start == StartMethod::kFork && linked_test_bridge != nullptr) {
    linked_test_bridge->IgnoreInheritedMocks();
  }
  EnterEnvironment(order, place);
  link.StartChecker(place.rank, place.world_size, *place.nodes == 1);
  at::set_num_threads(options.threads);
  if (order.snapshot) order.snapshot->Restore();

  // Never destroyed, as Gloo's destructor waits for work that may never end.
  static Membership* membership;
  membership = new Membership(
      {.place = place,
       .store_file = *place.nodes > 1 ? "" : order.dir / ".store",
       .meeting = order.meeting,
       .device = options.gpus.empty()
                     ? c10::Device(c10::kCPU)
                     : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(
                                                   options.gpus[local_rank])),
       .timeout = options.group_timeout,
       .checked = true});
  const Encoded result = order.call.make(order.call.arguments,
                                         Worker(*membership, order.dir), [&] {
                                           if (!options.connect_lazily)
                                             membership->group();
                                         });
  link.ExitIfAFork(EXIT_SUCCESS);
  FinishCalls(AwaitOpenFutures);
  // Its last kernels may yet fail, and its last collectives need their peers.
  if (const c10::Device device = membership->options().device;
      device.is_cuda() && CudaIsInitialised()) {
    c10::impl::VirtualGuardImpl(c10::kCUDA).synchronizeDevice(device.index());
  }
  membership->Leave(link.Return(Pack(result)));
}

}  // namespace

int LaunchDepth() { return depth; }

void RunWorker(Channel channel, bool forked) {
  // What a worker printed before it died must not die with it.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // Outside the terminal's foreground group, a write could stop us.
  std::signal(SIGTTOU, SIG_IGN);
  message_of = MessageWithoutStack;
  WorkerLink& link = WorkerLink::Open(std::move(channel), forked);
  bool threw = false;
  RunWatched([&] { Work(link); },
             [&](const ExceptionText& exception) {
               threw = true;
               link.ReportException(exception);
             });
  std::exit(threw ? EXIT_FAILURE : EXIT_SUCCESS);
}

}  // namespace lockstep::internal::inline launch
