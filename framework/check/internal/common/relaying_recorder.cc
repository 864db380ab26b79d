#include "lockstep/check/internal/common/relaying_recorder.h"

#include <variant>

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

void RecorderReplay::Apply(RecorderEvent event) {
  std::visit(
      absl::Overload(
          [&](event::Join& e) { recorder_.Join(e.name, e.ranks); },
          [&](event::Rename& e) { recorder_.Rename(e.group, e.name); },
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
