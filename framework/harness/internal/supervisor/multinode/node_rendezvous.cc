#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <list>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/multinode/endpoint_store.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/ipc/address.h"
#include "lockstep/runif/internal/gpu_lease.h"

namespace lockstep::internal::inline multinode {
namespace {

// Until a caller has shown the token, it may be anybody.
constexpr size_t kMaxHelloBytes = size_t{64} * 1024;
constexpr size_t kMaxUnknownCallers = 256;
constexpr absl::Duration kExitWait = absl::Seconds(5);
constexpr absl::Duration kRetryInterval = absl::Milliseconds(50);

std::string ProgramText(const Machine& machine) {
  absl::crc32c_t checksum{0};
  std::ifstream file("/proc/self/exe", std::ios::binary);
  for (char buffer[64 * 1024]; file.read(buffer, sizeof(buffer)).gcount() > 0;)
    checksum = absl::ExtendCrc32c(checksum,
                                  {buffer, static_cast<size_t>(file.gcount())});
  return absl::StrFormat(
      "a binary with checksum %08x%s", static_cast<uint32_t>(checksum),
      machine.libtorch
          ? " for LibTorch " + absl::StrJoin(*machine.libtorch, ".")
          : "");
}

std::string NewToken() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(),
                         random());
}

// Reads the caller's first packet, and admits it if that has the token. Returns
// false if the packet has yet to come.
bool ReadHello(NodeLink& caller, Nodes& nodes, std::string& problem) {
  const std::optional<Packet> first = caller.Next(kMaxHelloBytes);
  if (!first) return !caller.status().ok();
  const auto* hello = first->As<packet::Hello>();
  if (hello == nullptr || hello->facts.token != nodes.facts[0].token)
    return true;
  const NodeFacts& facts = hello->facts;

  if (facts.nodes != nodes.place.world_size || facts.node < 1 ||
      facts.node >= facts.nodes) {
    problem = absl::StrCat(NodeName(facts), " was told of ", facts.nodes,
                           " nodes, and node 0 of ", nodes.place.world_size);
  } else if (nodes.links.contains(facts.node)) {
    problem = absl::StrCat("two programs were told that they are node ",
                           facts.node, ", on ", nodes.facts[facts.node].host,
                           " and on ", facts.host);
  } else {
    nodes.facts[facts.node] = facts;
    nodes.links.emplace(facts.node, std::move(caller));
    return true;
  }
  caller.Send(packet::Refusal{problem});
  return true;
}

// Waits for all other nodes. Returns an error message, or an empty string.
std::string AdmitAll(const Fd& listener, const Flags& flags, Nodes& nodes) {
  const absl::Duration deadline = Uptime() + flags.cluster_wait;
  std::list<NodeLink> callers;
  std::string problem;
  while (std::ssize(nodes.links) + 1 < nodes.place.world_size &&
         problem.empty()) {
    std::vector<pollfd> fds = {{.fd = listener.get(), .events = POLLIN}};
    for (const NodeLink& caller : callers)
      fds.push_back({.fd = caller.socket().get(), .events = POLLIN});
    if (Uptime() >= deadline || !PollUntil(absl::MakeSpan(fds), deadline)) {
      std::vector<int> missing;
      for (int node = 1; node < nodes.place.world_size; ++node) {
        if (!nodes.links.contains(node)) missing.push_back(node);
      }
      return absl::StrCat(
          absl::StrReplaceAll(NameRanks(missing), {{"rank", "node"}}), " of ",
          nodes.place.world_size, " did not come within ",
          absl::FormatDuration(flags.cluster_wait),
          ". Each needs the same program and flags, and must reach node 0 at ",
          nodes.place.master_address);
    }
    callers.remove_if(
        [&](NodeLink& caller) { return ReadHello(caller, nodes, problem); });
    if (fds[0].revents == 0) continue;
    Fd socket(accept4(listener.get(), nullptr, nullptr,
                      SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket.valid())
      callers.emplace_back(std::move(socket), flags.cluster_silence);
    if (callers.size() > kMaxUnknownCallers) callers.pop_front();
  }
  return problem;
}

// The master's name may stand for loopback on its own machine, as on Debian.
// The nodes there then take the address that a node elsewhere has reached.
void SettleAddresses(Nodes& nodes) {
  std::string first =
      AddressToward(nodes.place.master_address).value_or("127.0.0.1");
  for (const auto& [node, link] : nodes.links) {
    const std::string own = OwnEndOf(link.socket()).address;
    if (!own.empty() && !IsLoopback(own)) first = own;
  }
  for (NodeFacts& facts : nodes.facts) {
    if (facts.node == 0 || IsLoopback(facts.address)) facts.address = first;
  }
}

// An Aborted error means that node 0 has refused us. After any other, try
// again.
absl::StatusOr<NodeLink> TryToJoin(const Cluster& place,
                                   const EndpointStore& store,
                                   const Flags& flags, NodeFacts& own,
                                   absl::Duration deadline) {
  LOCKSTEP_ASSIGN_OR_RETURN(const LeaderEndpoint endpoint, store.Get());
  absl::StatusOr<Fd> socket =
      ConnectTo(place.master_address, endpoint.port,
                std::min(deadline, Uptime() + flags.cluster_silence));
  if (!socket.ok()) return absl::UnavailableError(socket.status().message());
  own.token = endpoint.token;
  own.address = OwnEndOf(*socket).address;
  NodeLink link(*std::move(socket), flags.cluster_silence);
  link.Send(packet::Hello{own});
  // Node 0 may have begun to wait only now. We wait longer than it does,
  // because its error message names the missing nodes.
  const std::optional<Packet> reply =
      link.Await(Uptime() + flags.cluster_wait + flags.cluster_silence);
  if (const auto* refusal = reply ? reply->As<packet::Refusal>() : nullptr)
    return absl::AbortedError(refusal->reason);
  const auto* welcome = reply ? reply->As<packet::Welcome>() : nullptr;
  if (welcome == nullptr)
    return absl::UnavailableError(
        "it did not answer at the address that it published");
  link.SetSilence(welcome->silence);
  return link;
}

}  // namespace

absl::Status Nodes::Health() const {
  for (const auto& [node, link] : links) {
    if (link.status().ok()) continue;
    return absl::UnavailableError(absl::StrCat(
        NodeName(facts[node]), " was lost: ", link.status().message()));
  }
  return absl::OkStatus();
}

absl::Status Nodes::PingAll() {
  for (auto& [node, link] : links) {
    link.ResetSilenceTimer();
    link.AwaitReply(link.Ask(packet::Ping()));
  }
  return Health();
}

void Nodes::TellToExit(int status) {
  for (auto& [node, link] : links) link.Send(packet::Exit{status});
  const absl::Duration deadline = Uptime() + kExitWait;
  for (auto& [node, link] : links) {
    while (const std::optional<Packet> next = link.Await(deadline)) {
      if (next->As<packet::Exit>() != nullptr) break;
    }
  }
}

void AwaitFirstNodesExit(NodeLink& link) {
  link.Send(packet::Exit());
  link.Await(Uptime() + kExitWait);
}

absl::StatusOr<Cluster> FindPlace() {
  absl::StatusOr<Cluster> place = DetectCluster();
  if (place.ok() && place->kind == ClusterKind::kLocal) {
    return absl::FailedPreconditionError(
        "--lockstep_cluster is given, but no launcher has set its variables. "
        "Start "
        "the program once per node with torchrun, srun or mpirun, or set RANK, "
        "WORLD_SIZE and MASTER_ADDR on each");
  }
  if (place.ok() && place->world_size > kMaxWorldSize) {
    return absl::OutOfRangeError(absl::StrCat(
        "the program was started ", place->world_size,
        " times, and a cluster has at most ", kMaxWorldSize, " nodes"));
  }
  return place;
}

NodeFacts OwnFacts(const Cluster& place, const Flags& flags,
                   const Machine& machine, bool needs_gpus) {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  std::vector<std::string> names;
  for (const testing::TestSuite* suite : AllSuites()) {
    for (const testing::TestInfo* test : TestsOf(*suite)) {
      if (test->should_run()) names.push_back(FullName(*test));
    }
  }
  NodeFacts facts{
      .node = place.rank,
      .nodes = place.world_size,
      .host = host,
      .program = ProgramText(machine),
      .tests_checksum =
          static_cast<uint32_t>(absl::ComputeCrc32c(absl::StrJoin(names, " "))),
      .tests = absl::StrCat(names.size(), " with the filter \"",
                            CutMiddle(GTEST_FLAG_GET(filter), 200), "\"",
                            flags.select.empty() ? ""
                                                 : " and --lockstep_select=" +
                                                       flags.select.text()),
      .needs_gpus = needs_gpus,
      .gpu_bf16 = machine.gpu_bf16,
      .gpu_note = machine.gpu_note};
  for (const Gpu& gpu : GpusOf(machine, std::getenv("CUDA_VISIBLE_DEVICES")))
    facts.gpu_ids.push_back(gpu.id);
  return facts;
}

absl::StatusOr<Nodes> GatherNodes(const Cluster& place, const Flags& flags,
                                  NodeFacts own) {
  LOCKSTEP_ASSIGN_OR_RETURN(const EndpointStore store,
                            EndpointStore::Open(place, flags.cluster_dir));
  Nodes nodes{.place = place};
  LOCKSTEP_ASSIGN_OR_RETURN(nodes.claim, store.Claim());
  own.token = NewToken();
  nodes.facts.assign(place.world_size, own);
  LOCKSTEP_ASSIGN_OR_RETURN(const Fd listener, Listen(place.master_address, 0));
  const absl::Cleanup clear = [&] { store.Clear(); };
  LOCKSTEP_RETURN_IF_ERROR(store.Put({OwnEndOf(listener).port, own.token}));

  std::string problem = AdmitAll(listener, flags, nodes);
  if (problem.empty()) problem = FindIncompatibility(nodes.facts);
  if (problem.empty() && !flags.cluster_dir.empty()) {
    absl::StatusOr<PrivateDir> dir = PrivateDir::MakeIn(flags.cluster_dir);
    problem = dir.status().message();
    if (dir.ok()) nodes.shared_dir.emplace(*std::move(dir));
  }
  for (auto& [node, link] : nodes.links) {
    if (problem.empty()) {
      link.Send(packet::Welcome{flags.cluster_silence});
    } else {
      link.Send(packet::Refusal{problem});
    }
  }
  if (!problem.empty()) return absl::AbortedError(problem);
  SettleAddresses(nodes);
  return nodes;
}

absl::StatusOr<NodeLink> JoinFirstNode(const Cluster& place, const Flags& flags,
                                       NodeFacts own) {
  LOCKSTEP_ASSIGN_OR_RETURN(const EndpointStore store,
                            EndpointStore::Open(place, flags.cluster_dir));
  const absl::Duration deadline = Uptime() + flags.cluster_wait;
  while (true) {
    absl::StatusOr<NodeLink> link =
        TryToJoin(place, store, flags, own, deadline);
    if (link.ok() || absl::IsAborted(link.status())) return link;
    if (Uptime() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat(NodeName(own), " did not meet node 0 within ",
                       absl::FormatDuration(flags.cluster_wait), ": ",
                       link.status().message(),
                       std::getenv("MASTER_ADDR") == nullptr
                           ? ". If it is on another host, set MASTER_ADDR"
                           : ""));
    }
    // We must poll, because neither a shared file nor a closed port can wake
    // us.
    absl::SleepFor(kRetryInterval);
  }
}

}  // namespace lockstep::internal::inline multinode
