// Records a rank's calls, so that a test can set a budget for communication.
//
//   const lockstep::CallLog log;
//   Step(model, batch);
//   EXPECT_THAT(log.calls(), ElementsAre(IsCall("allreduce", Le(4 << 20))));

#ifndef LOCKSTEP_EXPECT_CALL_LOG_H_
#define LOCKSTEP_EXPECT_CALL_LOG_H_

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "gmock/gmock.h"

namespace lockstep {

// Where a call was made. Use it only in the process that has made the call.
class CallSite {
 public:
  // Returns the function and the line, as in "Step train.cc:20 from main.cc:9".
  // The first use of each site can take a second. The conversion lets matchers
  // such as HasSubstr() take a site.
  std::string ToString() const;
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator std::string() const { return ToString(); }

  // Two sites are equal if their whole stacks are.
  bool operator==(const CallSite&) const = default;

  int internal_id = 0;  // For Lockstep's own use.
};

// One collective, send or receive.
struct LoggedCall {
  std::string op;     // As reports spell it, such as "allreduce" or "send".
  std::string group;  // The group's name, such as "world" or "tp".
  // The size of the call's inputs or of its outputs on this rank, whichever is
  // larger. So an all-gather counts its result, and a reduce-scatter its input.
  int64_t bytes = 0;
  std::string label;      // That of the CallLabel, if there was one.
  std::string arguments;  // Such as "float32[4, 8] SUM".
  CallSite site;
};

std::ostream& operator<<(std::ostream& out, const CallSite& site);
std::ostream& operator<<(std::ostream& out, const LoggedCall& call);

// While it lives, it records the calls that any thread of this rank makes on a
// checked group, and each call that a CUDA graph replays. Several may live at
// once, and other ranks need none. It blocks only in a rank that has captured
// calls, where the constructor and calls() wait for the device, and so for all
// calls in flight on it. The constructor throws std::logic_error outside a rank
// and if the checker is off, as an empty log would meet any budget.
class [[nodiscard]] CallLog {
 public:
  [[nodiscard]] CallLog();
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog();

  // The calls so far, the first one first. The result changes only in the next
  // call of calls() or bytes(), so use those two from one thread.
  const std::vector<LoggedCall>& calls() const;
  // The sum of their bytes.
  int64_t bytes() const;

 private:
  mutable std::vector<LoggedCall> calls_;
};

namespace internal::inline expect {
// Throws std::invalid_argument unless some call has that name.
void RequireOperation(std::string_view op);
}  // namespace internal::inline expect

// Matches a LoggedCall by its operation, and optionally by its bytes and group.
// Each may be a value or a matcher. It throws for a name that no operation has.
template <typename Op, typename Bytes = decltype(testing::_),
          typename Group = decltype(testing::_)>
auto IsCall(const Op& op, const Bytes& bytes = testing::_,
            const Group& group = testing::_) {
  if constexpr (std::is_convertible_v<Op, std::string_view>)
    internal::RequireOperation(op);
  return testing::AllOf(testing::Field("op", &LoggedCall::op, op),
                        testing::Field("bytes", &LoggedCall::bytes, bytes),
                        testing::Field("group", &LoggedCall::group, group));
}

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_CALL_LOG_H_
