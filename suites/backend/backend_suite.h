// A conformance suite for c10d backends. It compares every call, dtype, reduce
// op and layout with exact values, on 1 to 4 ranks. To run it on a backend of
// your own:
//
//   namespace suite = lockstep::backend_suite;
//
//   LOCKSTEP_BACKEND_SUITE(Mine, {
//       .world = lockstep::World(1, 2, 3, 4).NoGroup(),
//       .connect = [] { return NewBackend(lockstep::Store()); },
//       .expect = [](const suite::Trial& trial, int /*ranks*/) {
//         return trial.dtype == at::kBool ? suite::Outcome::kRefused
//                                         : suite::Outcome::kRight;
//       }});
//
// The suite wraps the backend in the checker, and labels each call with its
// trial. If a trial ends in a deadlock or a crash, as when only some ranks
// refuse it, return kUntried for it from `expect` to leave it out.
//
// The target is @lockstep//suites/backend:suite.

#ifndef LOCKSTEP_SUITES_BACKEND_BACKEND_SUITE_H_
#define LOCKSTEP_SUITES_BACKEND_BACKEND_SUITE_H_

#include <functional>
#include <ostream>
#include <vector>

// IWYU pragma: begin_exports
#include "lockstep/torch.h"
#include "suites/backend/trial.h"
// IWYU pragma: end_exports

// The cases are named `prefix`/BackendSuite.Trials/<op>/<size>ranks.
#define LOCKSTEP_BACKEND_SUITE(prefix, ...)                                   \
  namespace lockstep_backend_suite_##prefix {                                 \
    using ::lockstep::backend_suite::BackendSuite;                            \
    INSTANTIATE_TEST_SUITE_P(                                                 \
        prefix, BackendSuite,                                                 \
        ::testing::ValuesIn(::lockstep::backend_suite::CasesOf(__VA_ARGS__)), \
        ::testing::PrintToStringParamName());                                 \
  }                                                                           \
  static_assert(true)

namespace lockstep::backend_suite {

struct BackendUnderTest {
  // The world may have at most 4 ranks. Tensors are on Device().
  World world = World(1, 2, 3, 4);
  // Creates the backend. It is called once on every rank. By default the suite
  // uses the backend of Group().
  std::function<c10::intrusive_ptr<c10d::Backend>()> connect;
  // Returns the expected outcome of a trial on the rank where it is worst. By
  // default all trials must be kRight. A case also fails if the outcome is
  // better than expected, which tells you that a known defect has been fixed.
  std::function<Outcome(const Trial& trial, int ranks)> expect;
};

struct Case {
  BackendUnderTest backend;
  Op op = Op::kAllReduce;
};

inline void PrintTo(const Case& each, std::ostream* out) {
  *out << NameOf(each.op);
}

std::vector<Case> CasesOf(const BackendUnderTest& backend);

class BackendSuite : public testing::TestWithParam<Case> {};

// Returns the outcome of `trial` on Gloo with the CPU, in the LibTorch that
// this was built with.
Outcome ExpectOfGloo(const Trial& trial, int ranks);

}  // namespace lockstep::backend_suite

#endif  // LOCKSTEP_SUITES_BACKEND_BACKEND_SUITE_H_
