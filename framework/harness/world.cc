#include "lockstep/harness/world.h"

namespace lockstep {

using internal::WorldOptions;

const std::optional<internal::ExpectedFailure>& internal::harness::FailureOn(
    Backend backend, const WorldOptions& world) {
  const std::optional<ExpectedFailure>* failure = &world.failure;
  for (const auto& exception : world.exceptions) {
    if (exception.first == backend) failure = &exception.second;
  }
  return *failure;
}

std::vector<int64_t> internal::harness::PhaseSizes(int64_t size,
                                                   const WorldOptions& world) {
  std::vector<int64_t> sizes = world.later_sizes;
  sizes.insert(sizes.begin(), size);
  return sizes;
}

template <typename T>
World World::With(T WorldOptions::* option, T value) const {
  World world = *this;
  world.options_.*option = value;
  return world;
}

World::World(const std::vector<int>& sizes)
    : options_{.sizes = {sizes.begin(), sizes.end()}} {}

World World::AllGpus(int at_least) {
  return World(at_least)
      .Backends(Backend::kNccl)
      .With(&WorldOptions::all_gpus, true);
}

World World::Then(int64_t size) const {
  World world = *this;
  world.options_.later_sizes.push_back(size);
  return world;
}

World World::NcclMode(lockstep::NcclMode mode) const {
  return With(&WorldOptions::nccl_mode, mode);
}

World World::Timeout(absl::Duration timeout) const {
  return With(&WorldOptions::timeout, timeout);
}

World World::Env(std::string name, std::string value) const {
  World world = *this;
  world.options_.variables.emplace_back(std::move(name), std::move(value));
  return world;
}

World World::NoGroup() const { return With(&WorldOptions::group, false); }

World World::Threads(int count) const {
  return With(&WorldOptions::threads, count);
}

World World::SameSeed() const { return With(&WorldOptions::same_seed, true); }

World World::Spawn() const { return With(&WorldOptions::spawn, true); }

World World::ReuseRanks() const { return With(&WorldOptions::reuse, true); }

World World::FailsWith(FailureKind kind, std::vector<std::string> texts) const {
  return FailsWithAnyOf({kind}, std::move(texts));
}

World World::FailsWithAnyOf(std::vector<FailureKind> kinds,
                            std::vector<std::string> texts) const {
  World world = *this;
  world.options_.failure = {std::move(kinds), std::move(texts)};
  return world;
}

World World::FailsOn(const std::vector<Backend>& backends, FailureKind kind,
                     const std::vector<std::string>& texts) const {
  World world = *this;
  for (const Backend backend : backends)
    world.options_.exceptions.emplace_back(
        backend, internal::ExpectedFailure{{kind}, texts});
  return world;
}

World World::PassesOn(const std::vector<Backend>& backends) const {
  World world = *this;
  for (const Backend backend : backends)
    world.options_.exceptions.emplace_back(backend, std::nullopt);
  return world;
}

World World::ExpectDeath(int rank) const {
  World world = *this;
  world.options_.expected_deaths.push_back(rank);
  return world;
}

World World::Explore(int schedules) const {
  return With(&WorldOptions::schedules, schedules);
}

}  // namespace lockstep
