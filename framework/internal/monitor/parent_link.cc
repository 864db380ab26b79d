#include "lockstep/internal/monitor/parent_link.h"

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline monitor {
namespace {

template <typename Number>
std::string_view BytesOfNumber(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

}  // namespace

void ParentLink::SendException(const ExceptionText& exception) const {
  const auto stack = std::make_unique<RawStack>();
  stack->Capture();
  Send<ChildMessage<>>(
      ExceptionThrown{.type = CutMiddle(exception.type, kMaxNameBytes),
                      .message = CutMiddle(exception.message, kMaxTextBytes),
                      .raw_stack = std::string(stack->text()),
                      .already_reported = exception.already_reported});
}

void ParentLink::SendFatalSignal(int signal) const {
  SendReport(crash_report::FatalSignal(), BytesOfNumber(signal));
}

void ParentLink::SendRecovered() const {
  SendReport(crash_report::Recovered(), {});
}

void ParentLink::SendFinalStack(std::string_view raw_stack) const {
  SendTextReport(crash_report::FinalStack(), raw_stack);
}

void ParentLink::SendRequestedStack(std::string_view raw_stack) const {
  SendTextReport(crash_report::RequestedStack(), raw_stack);
}

void ParentLink::SendThreadStack(int thread, std::string_view raw_stack) const {
  const uint32_t fields[] = {static_cast<uint32_t>(thread),
                             static_cast<uint32_t>(raw_stack.size())};
  SendReport(crash_report::ThreadStack(), BytesOfNumber(fields), raw_stack);
}

void ParentLink::SendTerminated(std::string_view reason) const {
  SendTextReport(crash_report::Terminated(), reason);
}

void ParentLink::SendSanitizerReport(std::string_view summary) const {
  SendTextReport(crash_report::SanitizerReport(), summary);
}

void ParentLink::SendTextReport(const CrashReport& empty,
                                std::string_view text) const {
  const auto size = static_cast<uint32_t>(text.size());
  SendReport(empty, BytesOfNumber(size), text);
}

void ParentLink::SendReport(const CrashReport& empty, std::string_view field,
                            std::string_view rest) const {
  // A variant starts with its index, and CrashReport is first in ChildMessage.
  const char indices[] = {0, static_cast<char>(empty.index())};
  if (!channel_.SendBytes({{indices, sizeof(indices)}, field, rest}))
    ExitAsLost();
}

void ParentLink::ExitAsLost() const {
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, lost_text_.data(), lost_text_.size());
  _exit(lost_status_);
}

}  // namespace lockstep::internal::inline monitor
