// Measures what one more test adds to the wall time of a test program.
//
// Each sample runs the program with one case and again with more, and divides
// the difference by the cases added. Workloads take turns, so that a change in
// the machine's load hits all alike.

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

constexpr int kSamples = 9;

struct Workload {
  std::string_view title;
  std::string_view test;  // In workloads.cc.
  size_t added_cases;
  std::string_view kind;  // How each case must fail. Empty if it must pass.
  bool check = true;
};

constexpr Workload kWorkloads[] = {
    {"2 ranks, one allreduce", "Passing.On2", 100, ""},
    {"8 ranks, one allreduce", "Passing.On8", 20, ""},
    {"2 spawned ranks, one allreduce", "Passing.Spawned", 2, ""},
    {"2,000 small allreduces", "Passing.SmallCalls", 1, ""},
    {"the same, checker off", "Passing.SmallCalls", 1, "", false},
    {"5 allreduces of 64 MiB", "Passing.LargeCalls", 2, ""},
    {"the same, checker off", "Passing.LargeCalls", 2, "", false},
    {"launch of 2 by fork", "Launching.Fork", 40, ""},
    {"launch of 2 by fork server", "Launching.ForkServer", 100, ""},
    {"launch of 2 by spawn", "Launching.Spawn", 4, ""},
    {"assertion while a peer waits", "Failing.Assertion", 5, "assertion"},
    {"exception while a peer waits", "Failing.Exception", 5, "exception"},
    {"crash while a peer waits", "Failing.Crash", 2, "crash"},
    {"mismatch", "Failing.Mismatch", 5, "collective-mismatch"},
    {"deadlock", "Failing.Deadlock", 5, "deadlock"},
};

// Exits unless every case has the right verdict.
absl::Duration TimeRun(const Workload& workload, size_t cases) {
  std::string filter = "--gtest_filter=";
  for (size_t i = 0; i < cases; ++i) {
    absl::StrAppend(&filter, workload.test, "/", i, ":");
  }
  const absl::Time start = absl::Now();
  const Outcome outcome =
      RunProgram("tools/benchmark/workloads",
                 {filter, workload.check ? "--lockstep_check=on"
                                         : "--lockstep_check=off"});
  const absl::Duration time = absl::Now() - start;

  const bool right =
      workload.kind.empty()
          ? outcome.Passed().size() == cases
          : outcome.Kinds() == std::vector(cases, std::string(workload.kind));
  if (!right) {
    absl::FPrintF(stderr, "%s went wrong: %s\n", workload.test,
                  testing::PrintToString(outcome));
    std::exit(EXIT_FAILURE);
  }
  return time;
}

double SampleInMs(const Workload& workload) {
  const absl::Duration one = TimeRun(workload, 1);
  const absl::Duration more = TimeRun(workload, 1 + workload.added_cases);
  return absl::ToDoubleMilliseconds((more - one) / workload.added_cases);
}

void Run() {
  std::vector<std::vector<double>> samples(std::size(kWorkloads));
  for (int round = 1; round <= kSamples; ++round) {
    absl::FPrintF(stderr, "round %d of %d\n", round, kSamples);
    for (size_t i = 0; i < samples.size(); ++i) {
      samples[i].push_back(SampleInMs(kWorkloads[i]));
    }
  }
  absl::PrintF("%-32s %8s %8s %8s\n", "One more test, in ms", "median", "least",
               "most");
  for (size_t i = 0; i < samples.size(); ++i) {
    std::ranges::sort(samples[i]);
    absl::PrintF("%-32s %8.1f %8.1f %8.1f\n", kWorkloads[i].title,
                 samples[i][kSamples / 2], samples[i].front(),
                 samples[i].back());
  }
}

}  // namespace
}  // namespace lockstep::e2e

int main() { lockstep::e2e::Run(); }
