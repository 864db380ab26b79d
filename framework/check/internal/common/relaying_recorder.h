// The recorder of a rank whose peers may be on other machines, and the replay
// of its events on the machine that compares them.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_RELAYING_RECORDER_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_RELAYING_RECORDER_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/check/internal/common/comparing_recorder.h"
#include "lockstep/check/internal/common/recorder.h"

namespace lockstep::internal::inline check {

// Compares no calls. It passes every operation to `relay`, under the table's
// lock, so that the events of all threads have one order.
class RelayingRecorder final : public Recorder {
 public:
  using Relay = std::function<void(const RecorderEvent&)>;

  RelayingRecorder(SharedCallTable table, int rank, int world_size, Sink sink,
                   Relay relay)
      : Recorder(std::move(table), rank, world_size, std::move(sink)),
        relay_(std::move(relay)) {}

  void AddSite(int site, const std::string& raw_stack) override;
  void NoteSource(const Call& call, int member) override;
  void AllowUnanswered(const Call& call) override;
  void Withdraw(const Call& call) override;

 private:
  std::optional<Finding> Match(Access& table, const Call& call,
                               const std::string& entry) override;
  void OnChange(const RecorderEvent& event) override { relay_(event); }

  void LockAndRelay(const RecorderEvent& event);

  const Relay relay_;
};

// Repeats the events of one rank's RelayingRecorder on another table.
class RecorderReplay {
 public:
  RecorderReplay(SharedCallTable table, int rank, int world_size,
                 Recorder::Sink sink)
      : recorder_(std::move(table), rank, world_size, std::move(sink),
                  ComparingRecorder::Source::kReplay) {}

  // Throws RefusedCall after it has reported a mismatch, and std::out_of_range
  // for an event that names no member of its group.
  void Apply(RecorderEvent event);

 private:
  ComparingRecorder recorder_;
  // Maps the ids of the rank's own table to those of this one.
  std::map<SharedCallTable::Id, SharedCallTable::Id> ids_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_RELAYING_RECORDER_H_
