// Limits how often the checker delays a program to bring out a bad timing.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_HOLD_BUDGET_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_HOLD_BUDGET_H_

#include <map>
#include <mutex>
#include <utility>

namespace lockstep::internal::inline check {

// A hold delays something until the program has got further, or until the hold
// expires. Only the first few calls from each site get one, and no call does
// once holds have expired at two sites. This class is thread-safe.
class HoldBudget {
 public:
  // Returns whether a hold may begin. Holds that are `rare` are limited only in
  // how many may run at a time.
  bool Take(int site, bool rare = false) {
    const std::scoped_lock lock(mutex_);
    if (running_ >= kMaxRunning) return false;
    if (!rare) {
      if (expired_ >= kMaxExpired || holds_[site] >= kMaxPerSite) return false;
      ++holds_[site];
    }
    ++running_;
    return true;
  }

  // Ends a hold. If it has `expired`, calls from that site are not held again.
  void GiveBack(int site, bool expired) {
    const std::scoped_lock lock(mutex_);
    --running_;
    if (expired && std::exchange(holds_[site], kNever) != kNever) ++expired_;
  }

  // Forgets all earlier holds.
  void Renew() {
    const std::scoped_lock lock(mutex_);
    holds_.clear();
    expired_ = 0;
  }

 private:
  static constexpr int kMaxPerSite = 4;
  static constexpr int kNever = kMaxPerSite + 1;
  static constexpr int kMaxRunning = 16;
  static constexpr int kMaxExpired = 2;

  std::mutex mutex_;
  std::map<int, int> holds_;  // By the site of the call.
  int running_ = 0;
  int expired_ = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_HOLD_BUDGET_H_
