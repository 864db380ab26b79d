#include "lockstep/harness/internal/supervisor/future_watch.h"

#include <algorithm>
#include <utility>

#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {

void FutureWatch::Begin(int rank, ReplyFunction reply) {
  waiting_[rank] = std::move(reply);
  next_look_ = last_arrival_ = Uptime();
}

absl::Duration FutureWatch::Advance() {
  if (waiting_.empty() || processes_.table() == nullptr)
    return absl::InfiniteDuration();
  const absl::Duration now = Uptime();
  if (now < next_look_) return next_look_;

  if (const auto bytes = processes_.table()->ReadConsistent(); bytes.ok()) {
    const CallTableSnapshot calls = ParseCalls(*bytes, record_);
    for (const int rank : DoneWithFutures(record_, calls, now)) {
      record_.ranks[rank].awaits_futures.reset();
      if (const auto reply = waiting_.extract(rank))
        reply.mapped()(to_rank::Resume());
    }
  }
  // Most futures are about to complete, so the first looks come soonest.
  next_look_ =
      Uptime() + std::clamp((now - last_arrival_) / 4, absl::Milliseconds(1),
                            absl::Milliseconds(20));
  return next_look_;
}

}  // namespace lockstep::internal::inline supervisor
