// Short ways to write the programs of this suite. They use Device(), so that
// --lockstep_backend=nccl_one_gpu runs them on real NCCL.
//
//   RULE(Name, world, kind, "words of the report"...) {
//     if (Faulty()) { ... } else { ... }
//   }
//
// The case named Faulty must fail in that way, and the one named Twin must
// pass.

#ifndef LOCKSTEP_SUITES_NCCL_RULES_PROGRAMS_H_
#define LOCKSTEP_SUITES_NCCL_RULES_PROGRAMS_H_

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/torch.h"

#define RULE(name, world, kind, ...)                                \
  void name##Program();                                             \
  DIST_TEST(name, Faulty, (world).FailsWith(kind, {__VA_ARGS__})) { \
    name##Program();                                                \
  }                                                                 \
  DIST_TEST(name, Twin, world) { name##Program(); }                 \
  void name##Program()

namespace lockstep::nccl_rules {

using Tensors = std::vector<at::Tensor>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using enum FailureKind;

// The timeout is short, so that a hang that the checker misses fails soon.
inline World Nccl(int size, NcclMode mode = NcclMode::kLazyAndEager) {
  return World(size)
      .Backends(Backend::kNcclOnCpu)
      .NcclMode(mode)
      .Timeout(absl::Seconds(20));
}
inline World Lazy(int size) { return Nccl(size, NcclMode::kLazy); }
inline World Eager(int size) { return Nccl(size, NcclMode::kEager); }

inline bool Faulty() {
  const testing::TestInfo* test =
      testing::UnitTest::GetInstance()->current_test_info();
  return std::string_view(test->name()).starts_with("Faulty");
}

inline at::Tensor Filled(double value, at::ScalarType dtype = at::kFloat) {
  return at::full({4}, value, at::device(Device()).dtype(dtype));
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
