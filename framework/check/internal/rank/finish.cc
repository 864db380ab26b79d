#include "lockstep/check/internal/rank/finish.h"

#include <atomic>

#include "lockstep/check/internal/rank/call_errors.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/internal/base/process_local.h"

namespace lockstep::internal::inline check {
namespace {

struct Progress {
  std::atomic<int> open_futures = 0;
  std::atomic<bool> finishing = false;
  std::atomic<void (*)()> hook = nullptr;
};

}  // namespace

OpenFuture::OpenFuture() { ++ProcessLocal<Progress>().open_futures; }

OpenFuture::~OpenFuture() {
  std::atomic<int>& open = ProcessLocal<Progress>().open_futures;
  if (--open == 0) open.notify_all();
}

bool AnyFutureIsOpen() { return ProcessLocal<Progress>().open_futures > 0; }

void AwaitOpenFutures() {
  const std::atomic<int>& open = ProcessLocal<Progress>().open_futures;
  for (int count = open; count > 0; count = open) open.wait(count);
}

void FinishCalls(absl::FunctionRef<void()> await_futures) {
  ProcessLocal<Progress>().finishing = true;
  if (AnyFutureIsOpen()) await_futures();
  if (void (*const hook)() = ProcessLocal<Progress>().hook) hook();
  ProcessLocal<Progress>().finishing = false;
  InFlightCall::ReportUnobserved();
  ReportUnreceivedErrors();
}

void BeforeFinishingCalls(void (*hook)()) {
  ProcessLocal<Progress>().hook = hook;
}

bool IsFinishingCalls() { return ProcessLocal<Progress>().finishing; }

}  // namespace lockstep::internal::inline check
