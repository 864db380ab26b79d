// A backend of the user's that passes its calls on to one of Lockstep's.

#include "lockstep/groups/internal/torch_version.h"
#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

#if LOCKSTEP_TORCH_AT_LEAST(2, 12)
DIST_TEST(Delegation, ReachesSuspendAndResume, Ranks(1).NoGroup()) {
  struct Suspending : c10d::Backend {
    Suspending() : Backend(0, 1) {}
    void suspend() override { ++counts["suspend"]; }
    void resume() override { ++counts["resume"]; }
    std::unordered_map<std::string, uint64_t> getMemoryStats() override {
      return counts;
    }
    std::unordered_map<std::string, uint64_t> counts;
  };
  const auto backend = Checked(c10::make_intrusive<Suspending>(), "own");
  backend->suspend();
  backend->resume();
  EXPECT_THAT(backend->getMemoryStats(),
              testing::UnorderedElementsAre(testing::Pair("suspend", 1),
                                            testing::Pair("resume", 1)));
}
#endif

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
// This overrides the names from before LibTorch 2.14, and calls the new ones.
class WithOldNames : public c10d::Backend {
 public:
  WithOldNames() : Backend(Rank(), WorldSize()) {}

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return inner_->all_gather_single(output, input, options);
  }
  WorkPtr allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return inner_->all_gather_single_coalesced(outputs, inputs, options);
  }
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override {
    return inner_->gather_single(output, input, options);
  }
  WorkPtr _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    return inner_->reduce_scatter_single(output, input, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return inner_->reduce_scatter_single_coalesced(outputs, inputs, options);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return inner_->all_to_all_single(output, input, output_splits, input_splits,
                                     options);
  }

 private:
  const c10::intrusive_ptr<c10d::Backend> inner_ = Group()->getDefaultBackend();
};

DIST_TEST(Delegation, ReachesEachRenamedCollective,
          Ranks(2).Backends(Backend::kGloo, Backend::kNcclOnCpu)) {
  const c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<WithOldNames>();
  const at::Tensor gathered = at::arange(2.0);
  Tensors own = {at::full({1}, 1.0 * Rank())};
  Tensors all = {at::zeros({2})};
  Tensors part = {at::zeros({1})};
  const auto expect = [](const WorkPtr& work, const at::Tensor& output,
                         const at::Tensor& wanted) {
    work->wait();
    EXPECT_THAT(output, TensorEq(wanted));
    output.fill_(-1);
  };
  expect(backend->all_gather_single(all[0], own[0]), all[0], gathered);
  expect(backend->all_gather_single_coalesced(all, own), all[0], gathered);
  // Gloo has no gather into one tensor.
  if (Group()->getDefaultBackend()->getBackendName() != "gloo") {
    expect(backend->gather_single(all[0], own[0]), all[0],
           Rank() == 0 ? gathered : at::full({2}, -1.0));
  }

  Tensors input = {gathered.clone()};
  std::vector<int64_t> even;
  expect(backend->reduce_scatter_single(part[0], input[0]), part[0],
         2 * own[0]);
  expect(backend->reduce_scatter_single_coalesced(part, input), part[0],
         2 * own[0]);
  expect(backend->all_to_all_single(all[0], input[0], even, even), all[0],
         own[0].repeat({2}));
}

DIST_TEST(Delegation, IsCheckedUnderTheNewNames,
          Ranks(2).FailsWith(kCollectiveMismatch, {"all_gather_single"})) {
  at::Tensor own = at::ones({1}, Rank() == 0 ? at::kFloat : at::kInt);
  at::Tensor all = own.repeat({2});
  WithOldNames().all_gather_single(all, own)->wait();
}
#endif

}  // namespace
}  // namespace lockstep::checker_test
