#include "lockstep/harness/world.h"

namespace lockstep {

World::World(const std::vector<int>& sizes)
    : options_{.sizes = {sizes.begin(), sizes.end()}} {}

World World::AllGpus(int at_least) {
  World world = World(at_least).Backends(Backend::kNccl);
  world.options_.all_gpus = true;
  return world;
}

World World::Timeout(absl::Duration timeout) const {
  World world = *this;
  world.options_.timeout = timeout;
  return world;
}

World World::Env(std::string name, std::string value) const {
  World world = *this;
  world.options_.variables.emplace_back(std::move(name), std::move(value));
  return world;
}

World World::NoGroup() const {
  World world = *this;
  world.options_.group = false;
  return world;
}

World World::Threads(int count) const {
  World world = *this;
  world.options_.threads = count;
  return world;
}

World World::SameSeed() const {
  World world = *this;
  world.options_.same_seed = true;
  return world;
}

World World::Spawn() const {
  World world = *this;
  world.options_.spawn = true;
  return world;
}

World World::ReuseRanks() const {
  World world = *this;
  world.options_.reuse = true;
  return world;
}

World World::FailsWith(FailureKind kind, std::vector<std::string> texts) const {
  return FailsWithAnyOf({kind}, std::move(texts));
}

World World::FailsWithAnyOf(std::vector<FailureKind> kinds,
                            std::vector<std::string> texts) const {
  World world = *this;
  world.options_.failure = {std::move(kinds), std::move(texts)};
  return world;
}

World World::ExpectDeath(int rank) const {
  World world = *this;
  world.options_.expected_deaths.push_back(rank);
  return world;
}

World World::Explore(int schedules) const {
  World world = *this;
  world.options_.schedules = schedules;
  return world;
}

}  // namespace lockstep
