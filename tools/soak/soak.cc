// Runs many tests from four programs at once. Fails on a wrong verdict, on
// anything left behind, and if a supervisor's memory or descriptors grow.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

constexpr int kPrograms = 4;
// GoogleTest keeps each test's properties and failures.
constexpr int kGrowthKiB = 1024;
constexpr double kGrowthKiBPerCase = 0.5;

struct Holdings {
  int kib = 0;
  int descriptors = 0;
};

// `text` is what was printed for one case, from its name on.
bool HasItsVerdict(std::string_view text) {
  const std::string_view name = text.substr(0, text.find('\n'));
  const std::string wanted =
      absl::StrReplaceAll(name.substr(name.find("_must_") + 6), {{"_", "-"}});
  const Outcome outcome{.output = std::string(text)};
  const std::vector<std::string> kinds = outcome.Kinds();
  if (wanted == "pass") return outcome.Passed().size() == 1 && kinds.empty();
  return outcome.Failed().size() == 1 &&
         std::set(kinds.begin(), kinds.end()) == std::set{wanted};
}

Holdings HoldingsIn(std::string_view text) {
  Holdings holdings;
  std::istringstream(std::string(text.substr(text.find("\nholds ") + 7))) >>
      holdings.kib >> holdings.descriptors;
  return holdings;
}

bool SoakOne(int cases, int seed) {
  // The time limit turns a hang into wrong verdicts.
  const Outcome outcome =
      RunProgram("tools/soak/cases", {},
                 {{"SOAK_CASES", absl::StrCat(cases)},
                  {"SOAK_SEED", absl::StrCat(seed)},
                  {"TEST_TIMEOUT", absl::StrCat(60 + 2 * cases)}});
  std::vector<std::string_view> texts =
      absl::StrSplit(outcome.output, "[ RUN      ] ");
  texts.erase(texts.begin());
  if (std::ssize(texts) != cases) {
    absl::PrintF("seed %d: only %d cases ran in a program that %s\n", seed,
                 texts.size(), outcome.status.ToString());
    return false;
  }
  int wrong = 0;
  for (const std::string_view text : texts) {
    if (HasItsVerdict(text)) continue;
    ++wrong;
    absl::PrintF("seed %d: wrong verdict for %s\n", seed, text.substr(0, 4000));
  }
  const Holdings early = HoldingsIn(texts[cases / 100 * 10 + 2]);
  const Holdings late = HoldingsIn(texts[(cases - 3) / 10 * 10 + 2]);
  absl::PrintF(
      "seed %d: %d cases, %d failed, %d wrong verdicts; supervisor %d to %d "
      "KiB, %d to %d descriptors\n",
      seed, cases, outcome.Failed().size(), wrong, early.kib, late.kib,
      early.descriptors, late.descriptors);
  // RunProgram() reports there what was left behind.
  return wrong == 0 && !testing::UnitTest::GetInstance()->Failed() &&
         late.descriptors == early.descriptors &&
         late.kib - early.kib <= kGrowthKiB + kGrowthKiBPerCase * cases;
}

std::set<std::filesystem::path> SharedMemory() {
  return {std::filesystem::directory_iterator("/dev/shm"), {}};
}

bool Soak(int tests, int seed) {
  const std::set<std::filesystem::path> before = SharedMemory();
  const absl::Time start = absl::Now();
  for (int i = 0; i < kPrograms; ++i) {
    if (fork() == 0)
      std::exit(SoakOne((tests + i) / kPrograms, seed + i) ? EXIT_SUCCESS
                                                           : EXIT_FAILURE);
  }
  int passed = 0;
  for (int status = 0; wait(&status) > 0;) passed += status == 0 ? 1 : 0;
  const bool clean = std::ranges::includes(before, SharedMemory());
  absl::PrintF("%d of %d programs passed in %.0f s%s\n", passed, kPrograms,
               absl::ToDoubleSeconds(absl::Now() - start),
               clean ? "" : ", but /dev/shm has new files");
  return passed == kPrograms && clean;
}

}  // namespace
}  // namespace lockstep::e2e

int main(int argc, char** argv) {
  int tests = 10000;
  int seed = 1;
  if (argc > 3 || (argc > 1 && !absl::SimpleAtoi(argv[1], &tests)) ||
      (argc > 2 && !absl::SimpleAtoi(argv[2], &seed)) || tests < 40 ||
      tests > 1000000 || seed < 0 || seed > 1000000) {
    std::fputs(
        "usage: soak [TESTS [SEED]], with 40 to 1000000 tests and a seed from "
        "0 to 1000000\n",
        stderr);
    return EXIT_FAILURE;
  }
  return lockstep::e2e::Soak(tests, seed) ? EXIT_SUCCESS : EXIT_FAILURE;
}
