#include "lockstep/internal/stacks/raw_stack.h"

#include <link.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <charconv>
#include <climits>

namespace lockstep::internal::inline stacks {
namespace {

struct Walk {
  uintptr_t addresses[RawStack::kMaxFrames];
  size_t count = 0;
  bool interrupted = false;
};

_Unwind_Reason_Code VisitFrame(_Unwind_Context* context, void* data) {
  Walk& walk = *static_cast<Walk*>(data);
  int interrupted = 0;
  const uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
  if (interrupted != 0 && !walk.interrupted) {
    walk.interrupted = true;
    walk.count = 0;  // The frames so far belong to the signal handler.
  }
  if (address == 0 && interrupted == 0) return _URC_END_OF_STACK;
  // A return address may belong to the line after the call.
  walk.addresses[walk.count++] = interrupted != 0 ? address : address - 1;
  return walk.count < RawStack::kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

struct Lookup {
  uintptr_t address;
  const char* file = "?";
};

int VisitObject(dl_phdr_info* object, size_t /*size*/, void* data) {
  Lookup& lookup = *static_cast<Lookup*>(data);
  const uintptr_t address = lookup.address - object->dlpi_addr;
  for (const auto& segment :
       absl::MakeSpan(object->dlpi_phdr, object->dlpi_phnum)) {
    if (segment.p_type == PT_LOAD &&
        address - segment.p_vaddr < segment.p_memsz) {
      lookup = {.address = address, .file = object->dlpi_name};
      return 1;
    }
  }
  return 0;
}

}  // namespace

void RawStack::Capture() {
  Walk walk;
  _Unwind_Backtrace(VisitFrame, &walk);
  Assign({walk.addresses, walk.count});
}

void RawStack::Assign(absl::Span<const uintptr_t> addresses) {
  char program[PATH_MAX] = {};
  if (readlink("/proc/self/exe", program, sizeof(program) - 1) < 0) {
    program[0] = '?';
  }
  size_ = 0;
  for (const uintptr_t address : addresses.subspan(0, kMaxFrames)) {
    Lookup lookup{.address = address};
    dl_iterate_phdr(VisitObject, &lookup);
    Append(lookup.address, *lookup.file == '\0' ? program : lookup.file);
  }
}

void RawStack::Append(uintptr_t address, std::string_view file) {
  constexpr size_t kDigits = 2 * sizeof(address);
  if (size_ + kDigits + file.size() + 2 > sizeof(text_)) return;
  char* end = text_ + size_;
  end = std::to_chars(end, end + kDigits, address, 16).ptr;
  *end++ = ' ';
  end = std::ranges::copy(file, end).out;
  *end++ = '\n';
  size_ = end - text_;
}

}  // namespace lockstep::internal::inline stacks
