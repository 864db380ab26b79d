// The recorder of a rank whose peers all share its call table.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_COMPARING_RECORDER_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_COMPARING_RECORDER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "lockstep/check/internal/common/recorder.h"

namespace lockstep::internal::inline check {

// Compares each call with those that other ranks have posted before it, so a
// mismatch is found before the backend gets the call. A call stays in the table
// until its last peer arrives, and that peer removes it.
class ComparingRecorder final : public Recorder {
 public:
  enum class Source {
    kLive,
    // The calls of different ranks may arrive in another order than that in
    // which they were made.
    kReplay,
  };

  ComparingRecorder(SharedCallTable table, int rank, int world_size, Sink sink,
                    Source source = Source::kLive)
      : Recorder(std::move(table), rank, world_size, std::move(sink)),
        source_(source) {}

  void AddSite(int site, const std::string& raw_stack) override;
  void NoteSource(const Call& call, int member) override;
  void AllowUnanswered(const Call& call) override;
  void Withdraw(const Call& call) override;

 private:
  // A receive that cannot be paired yet, because the sender of an earlier
  // receive from any rank is still unknown.
  struct Deferred {
    Call call;
    SharedCallTable::Id id = 0;
  };

  // Each of these returns the mismatch that it has found, if there is one.
  std::optional<Finding> Match(Access& table, const Call& call,
                               const std::string& entry) override;
  std::optional<Finding> PostCollective(Access& table, const Call& call,
                                        const std::string& entry);
  std::optional<Finding> PostTransfer(Access& table, const Call& call);
  std::optional<Finding> Pair(Access& table, const Call& call);
  std::optional<Finding> PairDeferred(Access& table, uint64_t group, int tag);
  std::optional<Finding> CheckAnySource(Access& table, uint64_t group,
                                        int receiver, int tag);
  std::optional<Finding> Check(const Call& call, std::string_view entry);

  void AddGivenUp(Access& table, const Call& call);

  const Source source_;
  // The deferred receives, by group and tag. The table's lock guards them.
  std::map<uint64_t, std::map<int, std::deque<Deferred>>> deferred_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_COMPARING_RECORDER_H_
