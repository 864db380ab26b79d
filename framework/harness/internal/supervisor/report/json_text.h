// Quotes text for JSON.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_JSON_TEXT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_JSON_TEXT_H_

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline report {

// Returns a valid JSON string, whatever bytes `text` holds.
inline std::string JsonString(std::string_view text) {
  return absl::StrCat(
      "\"",
      absl::StrReplaceAll(
          Printable(text),
          {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}, {"\t", "\\t"}}),
      "\"");
}

}  // namespace lockstep::internal::inline report

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_JSON_TEXT_H_
