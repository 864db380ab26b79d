#include "lockstep/harness/internal/rank/rank_crash_handler.h"

#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/gtest/live_mocks.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/stacks/crash_handler.h"

namespace lockstep::internal::inline rank {
namespace {

class RankCrashListener final : public CrashListener {
  void OnFault(int signal) override {
    TellSanitizerReport();
    Tell(kFatalSignal, signal);
  }
  void OnRecovered() override { Tell(kRecovered); }
  void OnFinalStack(std::string_view stack) override {
    TellSanitizerReport();
    Tell(kFinalStack, 0, {stack});
  }
  void OnRequestedStack(std::string_view stack) override {
    Tell(kRequestedStack, 0, {stack});
  }
  void OnLastWords(std::string_view words) override {
    Tell(kLastWords, 0, {words});
  }
  bool Finished() const override { return HasFinished(); }
  void EndForked(absl::FunctionRef<void()> end) override {
    TellSanitizerReport();
    VerifyLiveMocks();
    end();
  }
};

}  // namespace

void InstallRankCrashHandler(bool forked) {
  static RankCrashListener listener;
  InstallCrashHandler(listener, forked);
}

}  // namespace lockstep::internal::inline rank
