// Short ways to write the programs of this suite. They use Device(), so that
// --lockstep_backend=nccl_one_gpu runs them on real NCCL.
//
//   RULE(Name, world, kind, "words of the report"...) {
//     if (Faulty()) { ... } else { ... }
//   }
//
// The case named Faulty must fail in that way, and the one named Twin must
// pass.
//
// tools/gpu compares what these programs do on nccl_on_cpu and on real NCCL. It
// sets NCCL_RULES_MODE to "lazy" or "eager". All groups are then in that mode,
// and no case is expected to fail, so its verdict is what the program did.

#ifndef LOCKSTEP_SUITES_NCCL_RULES_PROGRAMS_H_
#define LOCKSTEP_SUITES_NCCL_RULES_PROGRAMS_H_

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/torch.h"

#define RULE(name, world, kind, ...)                             \
  void name##Program();                                          \
  DIST_TEST(name, Faulty, Failing(world, kind, {__VA_ARGS__})) { \
    name##Program();                                             \
  }                                                              \
  DIST_TEST(name, Twin, world) { name##Program(); }              \
  void name##Program()

namespace lockstep::nccl_rules {

using Tensors = std::vector<at::Tensor>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using enum FailureKind;

// Returns the mode that NCCL_RULES_MODE names, if it is set.
inline std::optional<NcclMode> ComparedMode() {
  const char* const value = std::getenv("NCCL_RULES_MODE");
  if (value == nullptr) return std::nullopt;
  const std::string_view name = value;
  TORCH_CHECK(name == "lazy" || name == "eager", "NCCL_RULES_MODE is \"", name,
              "\", and must be lazy or eager");
  return name == "lazy" ? NcclMode::kLazy : NcclMode::kEager;
}

inline World Failing(const World& world, FailureKind kind,
                     std::vector<std::string> texts = {}) {
  return ComparedMode() ? world : world.FailsWith(kind, std::move(texts));
}

// Leaves a program out of the comparison with real NCCL.
inline World NotCompared(const World& world) {
  return world.RunIf(Predicate("another NCCL_RULES_MODE",
                               [] { return !ComparedMode().has_value(); }));
}

// The timeout is short, so that a hang that the checker misses fails soon.
inline World Nccl(int size, NcclMode mode = NcclMode::kLazyAndEager) {
  const NcclMode actual = ComparedMode().value_or(mode);
  const World world = World(size)
                          .Backends(Backend::kNcclOnCpu)
                          .NcclMode(actual)
                          .Timeout(absl::Seconds(20));
  return mode == actual || mode == NcclMode::kLazyAndEager ? world
                                                           : NotCompared(world);
}
inline World Lazy(int size) { return Nccl(size, NcclMode::kLazy); }
inline World Eager(int size) { return Nccl(size, NcclMode::kEager); }

inline World Unconnected(int size) {
  return World(size).NoGroup().Timeout(absl::Seconds(20));
}

inline bool Faulty() {
  const testing::TestInfo* test =
      testing::UnitTest::GetInstance()->current_test_info();
  return std::string_view(test->name()).starts_with("Faulty");
}

inline at::Tensor Filled(double value, at::ScalarType dtype = at::kFloat) {
  // Real NCCL blocks in a send only if it does not fit in its buffers.
  const int64_t count = Device().is_cuda() && Faulty() ? int64_t{1} << 23 : 4;
  return at::full({count}, value, at::device(Device()).dtype(dtype));
}
inline double First(const at::Tensor& tensor) {
  return tensor.flatten()[0].item<double>();
}

inline int Next() { return (Rank() + 1) % WorldSize(); }
inline int Previous() { return (Rank() + WorldSize() - 1) % WorldSize(); }

inline WorkPtr Send(int to, const at::Tensor& tensor = Filled(Rank()),
                    const GroupPtr& group = Group(), int tag = 0) {
  Tensors tensors = {tensor};
  return group->send(tensors, to, tag);
}

inline WorkPtr Receive(int from, const at::Tensor& tensor = Filled(-1),
                       const GroupPtr& group = Group(), int tag = 0) {
  Tensors tensors = {tensor};
  return group->recv(tensors, from, tag);
}

inline WorkPtr AllReduce(const at::Tensor& tensor = Filled(1),
                         const GroupPtr& group = Group(),
                         const c10d::ReduceOp& reduce = {}) {
  Tensors tensors = {tensor};
  c10d::AllreduceOptions options;
  options.reduceOp = reduce;
  return group->allreduce(tensors, options);
}

inline WorkPtr InBatch(absl::FunctionRef<void()> calls) {
  Group()->startCoalescing(Device().type());
  calls();
  return Group()->endCoalescing(Device().type());
}

inline void WaitForAll(const std::vector<WorkPtr>& works) {
  for (const WorkPtr& work : works) work->wait();
}

// Makes all connections of a group of all ranks.
inline GroupPtr WarmUp(const GroupPtr& group = Group()) {
  AllReduce(Filled(1), group)->wait();
  for (int from = 0; from < WorldSize(); ++from) {
    for (int to = 0; to < WorldSize(); ++to) {
      if (from != to && Rank() == from) Send(to, Filled(0), group)->wait();
      if (from != to && Rank() == to) Receive(from, Filled(0), group)->wait();
    }
  }
  return group;
}

}  // namespace lockstep::nccl_rules

#endif  // LOCKSTEP_SUITES_NCCL_RULES_PROGRAMS_H_
