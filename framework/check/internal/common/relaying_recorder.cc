#include "lockstep/check/internal/common/relaying_recorder.h"

#include "absl/functional/overload.h"

namespace lockstep::internal::inline check {

namespace event = recorder_event;

void RelayingRecorder::LockAndRelay(const RecorderEvent& event) {
  const Access table = Lock();
  relay_(event);
}

void RelayingRecorder::AddSite(int site, const std::string& raw_stack) {
  LockAndRelay(event::AddSite{site, raw_stack});
}

void RelayingRecorder::NoteSource(const Call& call, int member) {
  LockAndRelay(event::NoteSource{call, member});
}

void RelayingRecorder::AllowUnanswered(const Call& call) {
  LockAndRelay(event::AllowUnanswered{call});
}

void RelayingRecorder::Withdraw(const Call& call) {
  LockAndRelay(event::Withdraw{call});
}

std::optional<Finding> RelayingRecorder::Match(Access& /*table*/,
                                               const Call& call,
                                               const std::string& /*entry*/) {
  relay_(event::Post{call});
  return std::nullopt;
}

void RelayingRecorder::OnJoin(const std::string& name,
                              const std::vector<int>& ranks) {
  relay_(event::Join{name, ranks});
}

void RelayingRecorder::OnNote(TableEntryType type, uint64_t group) {
  relay_(event::AddNote{type, group});
}

void RelayingRecorder::OnWait(SharedCallTable::Id id, const Wait& wait) {
  relay_(event::AddWait{id, wait});
}

void RelayingRecorder::OnThread(SharedCallTable::Id id,
                                const ThreadNote& note) {
  relay_(event::AddThread{id, note});
}

void RelayingRecorder::OnRemove(SharedCallTable::Id id) {
  relay_(event::Remove{id});
}

void RecorderReplay::Apply(RecorderEvent event) {
  std::visit(
      absl::Overload(
          [&](event::Join& e) { recorder_.Join(e.name, e.ranks); },
          [&](event::AddSite& e) { recorder_.AddSite(e.site, e.raw_stack); },
          [&](event::Post& e) { recorder_.Post(e.call); },
          [&](event::NoteSource& e) { recorder_.NoteSource(e.call, e.member); },
          [&](event::AllowUnanswered& e) { recorder_.AllowUnanswered(e.call); },
          [&](event::Withdraw& e) { recorder_.Withdraw(e.call); },
          [&](event::AddNote& e) { recorder_.AddNote(e.type, e.group); },
          [&](event::AddWait& e) { ids_[e.id] = recorder_.AddWait(e.wait); },
          [&](event::AddThread& e) {
            ids_[e.id] = recorder_.AddThread(e.note.thread, e.note.role);
          },
          [&](event::Remove& e) {
            if (const auto id = ids_.extract(e.id))
              recorder_.Remove(id.mapped());
          }),
      event);
}

}  // namespace lockstep::internal::inline check
