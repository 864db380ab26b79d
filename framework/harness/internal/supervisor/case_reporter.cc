#include "lockstep/harness/internal/supervisor/case_reporter.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/phases.h"
#include "lockstep/harness/internal/supervisor/report/rank_output.h"
#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/harness/internal/supervisor/report/timeline.h"
#include "lockstep/harness/internal/supervisor/verdict/expected_failure.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/internal/stacks/symbolize.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline supervisor {
namespace {

using testing::TestPartResult;

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

void AddAt(const testing::TestInfo& test, TestPartResult::Type type,
           const ReportPart& part) {
  const bool own = part.file.empty();
  AddResult(type, own ? test.file() : part.file.c_str(),
            own ? test.line() : part.line, part.text);
}

// Records the number of checked calls, which shows if the checker is off or the
// code bypasses it.
void RecordCallCounts(const RunResult& result) {
  int64_t calls = 0;
  for (const TestRecord* record : result.Records())
    calls += record->checked_calls;
  if (linked_adapter == nullptr && calls == 0) return;
  testing::Test::RecordProperty("lockstep_checked_calls", calls);
}

void RecordProperties(const RunResult& result) {
  RecordCallCounts(result);
  if (result.schedules > 0)
    testing::Test::RecordProperty("lockstep_schedules", result.schedules);
  if (result.fault_runs > 0)
    testing::Test::RecordProperty("lockstep_fault_runs", result.fault_runs);
  for (const TestRecord* record : result.Records()) {
    for (const auto& [key, value] : MergeProperties(*record))
      testing::Test::RecordProperty(Printable(key), Printable(value));
  }
}

template <typename... Words>
void Say(const Words&... words) {
  std::puts(Printable(absl::StrCat(words...)).c_str());
}

}  // namespace

std::filesystem::path OutputDir(const Flags& flags,
                                const Invocation& invocation) {
  const std::string dir = flags.output_dir.empty()
                              ? Variable("TEST_UNDECLARED_OUTPUTS_DIR")
                              : flags.output_dir;
  if (dir.empty())
    return flags.timeline ? invocation.directory / "lockstep-outputs" : "";
  return invocation.directory / dir;
}

CaseReporter::CaseReporter(const Flags& flags, const Invocation& invocation)
    : flags_(flags),
      invocation_(invocation),
      output_dir_(OutputDir(flags, invocation)),
      bazel_target_(Variable("TEST_TARGET")) {}

void CaseReporter::ClearOutputs(const std::string& name, int world_size) {
  if (output_dir_.empty() || !cases_run_.insert(name).second) return;
  std::error_code ignored;
  std::filesystem::remove(TimelinePath(output_dir_, name), ignored);
  for (int rank = 0; rank < world_size; ++rank)
    std::filesystem::remove(LogPath(output_dir_, name, rank), ignored);
}

std::optional<std::string> CaseReporter::WriteTimeline(
    const std::string& name, const RunResult& result) const {
  if (output_dir_.empty()) return std::nullopt;
  const std::filesystem::path path = TimelinePath(output_dir_, name);
  const absl::Status written = WriteOutputFile(
      path,
      Timeline(name, result.record, result.read_journal(), result.verdict));
  if (!written.ok())
    return absl::StrCat("no timeline: ", path.native(), ": ",
                        written.message());
  // A path inside Bazel's sandbox is useless after the test.
  if (flags_.output_dir.empty() &&
      !Variable("TEST_UNDECLARED_OUTPUTS_DIR").empty()) {
    return absl::StrCat("timeline: ", TimelinePath("", name).native(),
                        " in the test's outputs");
  }
  return "timeline: " + path.native();
}

std::string CaseReporter::Rerun(const testing::TestInfo& test,
                                const Variation& variation) const {
  Flags again = flags_;
  again.schedule = variation.holds;
  again.fault_site = variation.fault_site;
  if (variation.spawn) again.start = RankStart::kSpawn;
  std::vector<std::string> flags = FlagsToRerun(again);
  if (GTEST_FLAG_GET(also_run_disabled_tests)) {
    flags.emplace_back("--gtest_also_run_disabled_tests");
  }
  return RerunCommand({.program = invocation_.arguments.at(0),
                       .bazel_target = bazel_target_,
                       .cuda = KnownFacts().features.contains(Feature::kCuda),
                       .own_arguments = invocation_.own_arguments},
                      FullName(test), flags);
}

void CaseReporter::Report(const std::string& name, const Case& test_case,
                          const RunResult& result,
                          std::vector<std::string> notes_on_ranks) const {
  const testing::TestInfo& test = *test_case.test;
  const TestRecord& record = result.record;
  const Verdict& verdict = result.verdict;
  RecordProperties(result);
  if (std::ranges::any_of(record.ranks, &RankRecord::set_up_used_case_state)) {
    Say("Note: the next case gets fresh ranks, as an environment or "
        "SetUpTestSuite() has used SharedDir() or Store(), which each case "
        "gets anew.");
  }
  if (verdict.skip) {
    return AddAt(test, TestPartResult::kSkip,
                 {.file = verdict.skip->file,
                  .line = verdict.skip->line,
                  .text = Printable(verdict.skip->message)});
  }

  ReportContext context{.notes = result.notes};
  bool fails = !verdict.causes.empty();
  if (fails) {
    context.stacks = result.symbolizer
                         ? result.symbolizer->Finish(StacksOf(verdict))
                         : Symbolize(StacksOf(verdict), kSymbolizeLimit);
    const std::vector<std::string> on_phases = NotesOnPhases(result);
    context.notes.insert(context.notes.begin(), on_phases.begin(),
                         on_phases.end());
  }
  if (const std::optional<ExpectedFailure>& expected =
          FailureOn(test_case.shape.backend, test_case.world->options);
      expected && !(record.stop && record.stop->interrupted) &&
      !result.out_of_time) {
    std::string words;
    for (const ReportPart& part : WriteReport(verdict, context)) {
      absl::StrAppend(&words, part.text, "\n");
    }
    context.unmet_expectation = UnmetExpectation(*expected, verdict, words);
    fails = !context.unmet_expectation.empty();
    if (!fails) {
      Say("Failed as expected, with ", KindName(verdict.causes[0].kind), ": ",
          verdict.causes[0].sentence);
    }
  }
  if (fails)
    std::ranges::move(notes_on_ranks, std::back_inserter(context.notes));
  if (fails || flags_.timeline) {
    if (auto line = WriteTimeline(name, result))
      context.notes.push_back(*std::move(line));
  }
  if (!fails) {
    for (const std::string& note : context.notes) Say("  ", note);
    return;
  }
  context.outputs = result.outputs;
  context.rerun = Rerun(test, result.variation);
  for (const ReportPart& part : WriteReport(verdict, context)) {
    AddAt(test, TestPartResult::kNonFatalFailure, part);
  }
}

}  // namespace lockstep::internal::inline supervisor
