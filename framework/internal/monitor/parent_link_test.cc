#include "lockstep/internal/monitor/parent_link.h"

#include <csignal>
#include <utility>

#include "gtest/gtest.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline monitor {
namespace {

TEST(ParentLink, EncodesCrashReportsAsToBytesDoes) {
  auto [child, parent] = Channel::MakePair().value();
  const ParentLink link(std::move(child), "lost\n", 1);
  link.SendFatalSignal(SIGBUS);
  link.SendRecovered();
  link.SendFinalStack("final");
  link.SendRequestedStack("");
  link.SendThreadStack(7, "thread");
  link.SendTerminated("reason");
  link.SendSanitizerReport("summary");

  const CrashReport expected[] = {crash_report::FatalSignal{SIGBUS},
                                  crash_report::Recovered(),
                                  crash_report::FinalStack{"final"},
                                  crash_report::RequestedStack{""},
                                  crash_report::ThreadStack{7, "thread"},
                                  crash_report::Terminated{"reason"},
                                  crash_report::SanitizerReport{"summary"}};
  for (const CrashReport& report : expected) {
    const auto received = parent.Receive<ChildMessage<int>>().value().value();
    EXPECT_EQ(ToBytes(std::get<CrashReport>(received.message)),
              ToBytes(report));
  }
}

TEST(ParentLinkDeathTest, ExitsIfTheParentIsGone) {
  const ParentLink link(Channel(), "it is lost\n", 42);
  EXPECT_EXIT(link.SendRecovered(), testing::ExitedWithCode(42), "it is lost");
}

}  // namespace

}  // namespace lockstep::internal::inline monitor
