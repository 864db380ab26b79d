// What a CallLog records, and how it prints.

#include <stdexcept>
#include <string>
#include <thread>

#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Le;
using ::testing::Not;
using ::testing::SizeIs;

World Logged() {
  return Ranks(2).Backends(Backend::kGloo, Backend::kNcclOnCpu);
}

at::Tensor Floats(int64_t count) { return at::ones({count}, Device()); }

DIST_TEST(ACallLog, HasTheCallsOfItsLifeInTheirOrder, Logged()) {
  const GroupPtr pair = NewGroup({0, 1}, "pair");
  AllReduce(Floats(1))->wait();
  const CallLog log;
  EXPECT_THAT(log.calls(), IsEmpty());
  AllReduce(Floats(4), pair)->wait();
  std::thread([] { Broadcast(Floats(3))->wait(); }).join();
  {
    const CallLog inner;
    const CallLabel label("eval");
    AllGather({Floats(2), Floats(2)}, Floats(2))->wait();
    EXPECT_THAT(inner.calls(), ElementsAre(Field(&LoggedCall::label, "eval")));
  }
  (Rank() == 0 ? Send(1, Floats(5)) : Receive(0, Floats(5)))->wait();
  Sync();
  Group()->barrier()->wait();
  EXPECT_THAT(
      log.calls(),
      ElementsAre(IsCall("allreduce", 16, "pair"),
                  IsCall("broadcast", Le(12), "world"), IsCall("allgather", 16),
                  IsCall(Rank() == 0 ? "send" : "recv", 20),
                  IsCall("barrier", 0)));
  EXPECT_EQ(log.bytes(), 64);
  EXPECT_THAT(log.calls()[0], AllOf(Not(IsCall("allreduce", Le(15))),
                                    Not(IsCall("allreduce", 16, "world")),
                                    Not(IsCall("send"))));
}

DIST_TEST(ACallLog, SaysWhereEachCallWasMade, Logged()) {
  const CallLog log;
  for (int i = 0; i < 2; ++i) AllReduce(Floats(4))->wait();
  const int line = __LINE__ + 1;
  AllReduce(Floats(4))->wait();
  ASSERT_THAT(log.calls(), SizeIs(3));
  EXPECT_EQ(log.calls()[0].site, log.calls()[1].site);
  EXPECT_NE(log.calls()[0].site, log.calls()[2].site);
  EXPECT_THAT(log.calls()[2].site,
              HasSubstr("call_log_test.cc:" + std::to_string(line)));
  EXPECT_THAT(testing::PrintToString(log.calls()),
              ContainsRegex("\n +allreduce float32.4. SUM .16 bytes, in group "
                            "\"world\". in .*call_log_test.cc:"));
}

TEST(IsCall, RefusesANameThatNoCallHas) {
  EXPECT_THAT(
      [] { IsCall("all_reduce"); },
      testing::ThrowsMessage<std::invalid_argument>(HasSubstr(" allreduce, ")));
}

TEST(ACallLogThatWouldSeeNothing, Throws) {
  EXPECT_THAT(
      [] { const CallLog log; },
      testing::ThrowsMessage<std::logic_error>(HasSubstr("would see no call")));
}

}  // namespace
}  // namespace lockstep::checker_test
