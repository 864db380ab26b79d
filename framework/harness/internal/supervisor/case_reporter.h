// Gives the result of a distributed case to GoogleTest.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_REPORTER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_REPORTER_H_

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/spawn.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Returns where logs and timelines go, or an empty path if there are none.
std::filesystem::path OutputDir(const Flags& flags,
                                const Invocation& invocation);

class CaseReporter {
 public:
  // The arguments must outlive this object.
  CaseReporter(const Flags& flags, const Invocation& invocation);

  const std::filesystem::path& output_dir() const { return output_dir_; }

  // Removes the files that an earlier run of the program wrote for the case.
  // Those of this run stay, as --gtest_repeat appends to the logs.
  void ClearOutputs(const std::string& name, int world_size);

  // Compares the verdict with the failure that the case expects, if any. Adds
  // the report and the properties to GoogleTest's current test, and writes the
  // timeline. `notes_on_ranks` are shown only if the case fails.
  void Report(const std::string& name, const Case& test_case,
              const RunResult& result,
              std::vector<std::string> notes_on_ranks) const;

 private:
  // Writes the timeline, and returns a line that says where it is. Returns
  // nothing if there is no output directory.
  std::optional<std::string> WriteTimeline(const std::string& name,
                                           const RunResult& result) const;
  std::string Rerun(const testing::TestInfo& test,
                    const Variation& variation) const;

  const Flags& flags_;
  const Invocation& invocation_;
  const std::filesystem::path output_dir_;
  const std::string bazel_target_;
  std::set<std::string> cases_run_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_REPORTER_H_
