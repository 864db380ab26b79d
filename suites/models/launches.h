// For tests that launch workers.

#ifndef LOCKSTEP_SUITES_MODELS_LAUNCHES_H_
#define LOCKSTEP_SUITES_MODELS_LAUNCHES_H_

#include <cstdlib>
#include <map>
#include <ostream>
#include <string>

#include "lockstep/launch/launcher.h"
#include "lockstep/torch.h"

namespace lockstep {

inline void PrintTo(StartMethod method, std::ostream* out) {
  *out << NameOf(method);
}

// Returns a world of one fresh process, with no launcher's variables set, from
// which a test can launch workers.
inline World Parent(StartMethod method = StartMethod::kSpawn) {
  const World world = World(1).NoGroup().Env("RANK", "").Env("WORLD_SIZE", "");
  return method == StartMethod::kSpawn
             ? world
             : world.RunIf(SkipOn(Platform::kWindows));
}

class EachStartMethod : public testing::TestWithParam<StartMethod> {
 protected:
  static Launcher On(int ranks) {
    return Launcher({.ranks = ranks, .start = GetParam()});
  }
};

// Runs the TEST_Ps of `fixture`, an EachStartMethod, each in a Parent().
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_LAUNCHING_SUITE(fixture)                      \
  DIST_SUITE_P(fixture, Parent(GetParam()));                   \
  INSTANTIATE_TEST_SUITE_P(                                    \
      , fixture,                                               \
      testing::Values(StartMethod::kSpawn, StartMethod::kFork, \
                      StartMethod::kForkServer),               \
      testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

inline void Barrier(const Worker& worker) {
  worker.group()->getDefaultBackend()->barrier()->wait();
}

inline void SetVariables(const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables)
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
}

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_MODELS_LAUNCHES_H_
