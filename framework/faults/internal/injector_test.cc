#include "lockstep/faults/internal/injector.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"

namespace lockstep::internal::inline faults {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class InjectorTest : public testing::Test {
 protected:
  Injector OfRank1(const std::vector<Fault>& faults, Schedule holds = {}) {
    InjectionPlan injection_plan{.holds = std::move(holds)};
    for (const Fault& fault : faults)
      injection_plan.faults.push_back(fault.internal_plan());
    return {
        injection_plan, 1, [this](const InjectionRequest& request) {
          requests_.push_back(absl::StrCat(request.is_hold ? "hold " : "fault ",
                                           request.index, " ", request.name));
        }};
  }

  std::vector<std::string> TakeRequests() {
    return std::exchange(requests_, {});
  }

 private:
  std::vector<std::string> requests_;
};

TEST_F(InjectorTest, CountsAllCallsOrThoseOfOneName) {
  Injector injector = OfRank1({Fault::Kill(1, BeforeCall(2)),
                               Fault::Kill(1, BeforeCall("send", 2)),
                               Fault::Kill(0, BeforeCall(1))});
  injector.BeforeCall("send", true);
  EXPECT_THAT(TakeRequests(), IsEmpty());
  injector.BeforeCall("recv", true);
  EXPECT_THAT(TakeRequests(), ElementsAre("fault 0 recv"));
  injector.BeforeCall("send", true);
  injector.BeforeCall("send", true);
  EXPECT_THAT(TakeRequests(), ElementsAre("fault 1 send"));
  EXPECT_EQ(injector.event_counts().calls, 4);
}

TEST_F(InjectorTest, KnowsACallByItsNumberWheneverItCompletes) {
  Injector injector = OfRank1({Fault::Kill(1, AfterCall("recv"))},
                              {{1, MomentKind::kAfterCall, 2}});
  const Injector::CallFaults first = injector.BeforeCall("recv", true);
  injector.AfterCall(injector.BeforeCall("recv", true).call);
  EXPECT_THAT(TakeRequests(), ElementsAre("hold 0 recv"));
  injector.AfterCall(first.call);
  EXPECT_THAT(TakeRequests(), ElementsAre("fault 0 recv"));
}

TEST_F(InjectorTest, APointArmsTheNextCallThatCanTakeTheFault) {
  Injector injector = OfRank1({Fault::Corrupt(1, AtPoint("p", 2))});
  injector.Pass(MomentKind::kPoint, "p");
  injector.Pass(MomentKind::kPoint, "other");
  EXPECT_FALSE(injector.BeforeCall("send", true).corrupt);
  injector.Pass(MomentKind::kPoint, "p");
  EXPECT_FALSE(injector.BeforeCall("barrier", false).corrupt);
  EXPECT_TRUE(injector.BeforeCall("send", true).corrupt);
  EXPECT_FALSE(injector.BeforeCall("send", true).corrupt);
}

TEST_F(InjectorTest, AFaultForOneCallDoesNotMoveToTheNext) {
  Injector injector = OfRank1({Fault::Corrupt(1, BeforeCall(1))});
  EXPECT_FALSE(injector.BeforeCall("barrier", false).corrupt);
  EXPECT_FALSE(injector.BeforeCall("send", true).corrupt);
}

}  // namespace
}  // namespace lockstep::internal::inline faults
