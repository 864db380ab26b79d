#include "lockstep/sharding_fixture.h"

#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/unit.h"

namespace lockstep {

World ShardingTest::Worlds(const std::vector<int>& sizes) {
  return World(sizes)
      .Backends(Backend::kGloo, Backend::kNccl, Backend::kGlooOneGpu)
      .RunIf(BuiltWith(Feature::kDistributed));
}

World ShardingTest::SpawnedWorld(int size) {
  return World(size).Spawn().RunIf(BuiltWith(Feature::kDistributed),
                                   NoSanitizer(Sanitizer::kAddress),
                                   NoSanitizer(Sanitizer::kThread));
}

testing::AssertionResult ShardingTest::SameState(
    const torch::nn::Module& actual, const torch::nn::Module& expected,
    const Tolerance& tolerance) {
  ModelState ours = GatherState(actual);
  for (const auto& [name, tensor] : GatherState(expected)) {
    const auto entry = ours.extract(name);
    if (!entry)
      return testing::AssertionFailure() << "it lacks \"" << name << "\"";
    testing::StringMatchResultListener why;
    if (!TensorNear(tensor, tolerance).MatchAndExplain(entry.mapped(), &why)) {
      return testing::AssertionFailure()
             << "it has a \"" << name << "\" " << why.str();
    }
  }
  if (ours.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "it has \"" << ours.begin()->first << "\" too";
}

testing::AssertionResult ShardingTest::HoldsOnlyShards(
    const torch::nn::Module& root) {
  const auto units = internal::UnitsOf(root);
  if (units.empty())
    return testing::AssertionFailure() << root.name() << " has no unit";
  for (const auto& unit : units) {
    if (unit->state() != internal::UnitState::kIdle)
      return testing::AssertionFailure() << unit->Name() << " is gathered";
    const auto& members = unit->flat().members();
    int64_t total = 0;
    for (const auto& member : members)
      total += c10::multiply_integers(member.shape);
    const int64_t shards =
        unit->flat().sharded() ? unit->group()->getSize() : 1;
    for (size_t i = 0; i < members.size(); ++i) {
      const at::Tensor& tensor = members[i].tensor;
      if (!tensor.is_alias_of(members[0].tensor) ||
          std::cmp_greater(
              tensor.storage().nbytes(),
              (total + shards - 1) / shards * tensor.element_size())) {
        return testing::AssertionFailure()
               << "\"" << unit->NameOf(i) << "\" lies outside the shard of "
               << unit->Name();
      }
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep
