// Each exhibit is a short program with a bug that people have really had, and a
// corrected version of it:
//
//   EXHIBIT(Name, world, kind, "words of the report"...) {
//     if (Buggy()) { ... } else { ... }
//   }
//
// The case named Bug must fail with that kind and those words. The case named
// Twin is the corrected version, and must pass. That holds on every backend,
// unless EXHIBIT_BY_BACKEND gives each case a world with its verdicts.

#ifndef LOCKSTEP_SUITES_ZOO_ZOO_H_
#define LOCKSTEP_SUITES_ZOO_ZOO_H_

#include <vector>

#include "lockstep/torch.h"
#include "suites/models/worlds.h"

#define EXHIBIT(name, world, kind, ...) \
  EXHIBIT_BY_BACKEND(                   \
      name, (world).FailsWith(FailureKind::kind, {__VA_ARGS__}), world)

#define EXHIBIT_BY_BACKEND(name, bug_world, twin_world)  \
  void name##Program();                                  \
  DIST_TEST(name, Bug, bug_world) { name##Program(); }   \
  DIST_TEST(name, Twin, twin_world) { name##Program(); } \
  void name##Program()

namespace lockstep::zoo {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline bool Buggy() {
  const testing::TestInfo* test =
      testing::UnitTest::GetInstance()->current_test_info();
  return std::string_view(test->name()).starts_with("Bug");
}

// Both of these sum in place.
inline WorkPtr StartSum(const at::Tensor& tensor) {
  Tensors tensors = {tensor};
  return Group()->allreduce(tensors);
}
inline at::Tensor Sum(const at::Tensor& tensor) {
  StartSum(tensor)->wait();
  return tensor;
}

}  // namespace lockstep::zoo

#endif  // LOCKSTEP_SUITES_ZOO_ZOO_H_
