// The operations of a Recorder as plain data, which can be sent to another
// machine and replayed there.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_EVENT_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_EVENT_H_

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// Each struct has the arguments of the
// Recorder method of the same name.
namespace recorder_event {
struct Join {
  std::string name;
  std::vector<int> ranks;
};
struct Rename {
  uint64_t group = 0;
  std::string name;
};
struct AddSite {
  int site = 0;
  std::string raw_stack;
};
struct Post {
  Call call;
};
struct NoteSource {
  Call call;
  int member = 0;
};
struct AllowUnanswered {
  Call call;
};
struct Withdraw {
  Call call;
};
struct AddNote {
  TableEntryType type = {};
  uint64_t group = 0;
};
struct AddWait {
  SharedCallTable::Id id = 0;
  Wait wait;
};
struct AddThread {
  SharedCallTable::Id id = 0;
  ThreadNote note;
};
struct Remove {
  SharedCallTable::Id id = 0;
};
}  // namespace recorder_event

using RecorderEvent =
    std::variant<recorder_event::Join, recorder_event::Rename,
                 recorder_event::AddSite, recorder_event::Post,
                 recorder_event::NoteSource, recorder_event::AllowUnanswered,
                 recorder_event::Withdraw, recorder_event::AddNote,
                 recorder_event::AddWait, recorder_event::AddThread,
                 recorder_event::Remove>;

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_EVENT_H_
