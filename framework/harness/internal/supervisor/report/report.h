// Puts a failed test's verdict into words, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_REPORT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_REPORT_H_

#include <set>
#include <string>
#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline report {

// The end of what one rank printed.
struct OutputExcerpt {
  std::string text;
  // Says what is missing from the text, if anything, and where to find it.
  std::string note;
};

struct ReportContext {
  NamedStacks stacks;
  std::vector<OutputExcerpt> outputs;  // By rank.
  // Extra lines, such as those on the injected delays and the timeline.
  std::vector<std::string> notes;
  std::string rerun;
  // How the verdict differs from what ExpectFailure() asked for, if it does.
  std::string unmet_expectation;
};

// Each part becomes one GoogleTest failure.
struct ReportPart {
  std::string file;  // Empty for the test's own file and line.
  int line = 0;
  std::string text;  // Valid UTF-8.
};

// Returns the raw stacks that the report will show.
std::set<std::string> StacksOf(const Verdict& verdict);

// Returns one part for each cause and one for an unmet expectation. Each starts
// with a line "[lockstep] <kind>: ...". The last part goes on with the
// consequences, the ranks' output and the rerun command.
std::vector<ReportPart> WriteReport(const Verdict& verdict,
                                    const ReportContext& context);

// How the test program was started.
struct RerunContext {
  std::string program;
  std::string bazel_target;  // Empty outside Bazel.
  bool cuda = false;
  std::vector<std::string> own_arguments;
};

// Returns the shell command that runs `test` again.
std::string RerunCommand(const RerunContext& launch, const std::string& test,
                         const std::vector<std::string>& flags);

}  // namespace lockstep::internal::inline report

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_REPORT_H_
