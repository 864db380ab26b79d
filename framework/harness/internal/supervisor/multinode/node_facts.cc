#include "lockstep/harness/internal/supervisor/multinode/node_facts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline multinode {

std::string NodeName(const NodeFacts& facts) {
  return absl::StrCat("node ", facts.node, " (", facts.host, ")");
}

std::string FindIncompatibility(const std::vector<NodeFacts>& nodes) {
  const NodeFacts& first = nodes.at(0);
  std::map<std::pair<std::string, std::string>, const NodeFacts*> gpu_users;
  for (const NodeFacts& node : nodes) {
    const auto differ = [&](const char* what, std::string NodeFacts::* words,
                            const char* advice) {
      return absl::StrCat("the nodes run different ", what, ": ",
                          NodeName(first), " has ", first.*words, ", and ",
                          NodeName(node), " has ", node.*words, ". ", advice);
    };
    if (node.program != first.program)
      return differ("programs", &NodeFacts::program,
                    "Start the same binary on all");
    if (node.tests_checksum != first.tests_checksum)
      return differ("tests", &NodeFacts::tests,
                    "Give all the same filter, selection and shard");
    for (const std::string& gpu : node.gpu_ids) {
      const NodeFacts* user =
          gpu_users.try_emplace({node.host, gpu}, &node).first->second;
      if (user == &node || !first.needs_gpus) continue;
      return absl::StrCat(
          NodeName(*user), " and ", NodeName(node),
          " see the same GPUs, as when the program is started once per GPU. It "
          "starts its ranks by itself, so start it once per machine: torchrun "
          "--nproc-per-node=1, srun --ntasks-per-node=1, or mpirun --map-by "
          "ppr:1:node");
    }
  }
  return "";
}

Machine WeakestMachine(Machine first, const std::vector<NodeFacts>& nodes) {
  for (const NodeFacts& node : nodes) {
    first.gpu_bf16 = first.gpu_bf16 && node.gpu_bf16;
    if (std::ssize(node.gpu_ids) >= first.gpus) continue;
    first.gpus = static_cast<int>(node.gpu_ids.size());
    first.gpu_note =
        absl::StrCat("on ", NodeName(node), node.gpu_note.empty() ? "" : ": ",
                     node.gpu_note);
  }
  return first;
}

Share ShareOf(int node, int nodes, int world_size) {
  const int each = world_size / nodes;
  const int odd = world_size % nodes;
  return {.first_rank = node * each + std::min(node, odd),
          .ranks = each + (node < odd ? 1 : 0)};
}

}  // namespace lockstep::internal::inline multinode
