#include "lockstep/harness/rank_ending.h"

#include "lockstep/harness/live_mocks.h"
#include "lockstep/harness/protocol.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/process/ending.h"

namespace lockstep::internal {
namespace {

class RankEnding final : public EndingListener {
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

void WatchRankEnding(bool forked) {
  static RankEnding listener;
  WatchEnding(listener, forked);
}

}  // namespace lockstep::internal
