// Uses the launcher without GoogleTest: program <scenario> <start method>

#include <dlfcn.h>
#include <unistd.h>

#include <iostream>
#include <string>
#include <vector>

#include "lockstep/launch/launcher.h"

namespace {

using lockstep::Worker;

int64_t SumOfRows(const Worker& worker, const at::Tensor& rows) {
  std::vector<at::Tensor> sum = {rows[worker.rank()].clone()};
  worker.group()->allreduce(sum)->wait();
  std::cout << "out " + std::to_string(worker.rank()) + "\n";
  std::cerr << "err " + std::to_string(worker.rank()) + "\n";
  return sum[0].item<int64_t>();
}

void HoldOn(const Worker& worker, const at::Tensor& /*shared*/) {
  if (worker.rank() == 0) std::cout << "holding\n";
  pause();
}

void RunScenario(const std::string& scenario,
                 const lockstep::Launcher& launcher) {
  if (scenario == "hang") return launcher.Run(HoldOn, at::ones({1 << 20}));
  std::cout << "before\n";
  const int64_t sum = launcher.Run(SumOfRows, at::arange(1, 4))[0];
  std::cout << "sum " << sum << "\n";
  if (dlsym(RTLD_DEFAULT, "_ZN7testing8UnitTest11GetInstanceEv") != nullptr) {
    std::cout << "GoogleTest is linked\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string scenario = argc == 3 ? argv[1] : "";
  if (scenario.empty()) return 2;
  // In the "conditional" scenario, only the parent calls InitLauncher().
  const bool is_parent = std::getenv("PARENT_HAS_RUN") == nullptr;
  setenv("PARENT_HAS_RUN", "1", /*replace=*/1);
  if (scenario != "forgetful" && (scenario != "conditional" || is_parent)) {
    lockstep::InitLauncher(argc, argv);
  }
  std::cout << "main goes on\n";
  try {
    RunScenario(scenario, lockstep::Launcher(
                              {.ranks = 3,
                               .start = lockstep::ParseStartMethod(argv[2])}));
  } catch (const std::exception& error) {
    std::cout << (is_parent ? "parent: " : "child: ") << error.what() << "\n";
    return 1;
  }
}
