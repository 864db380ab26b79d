#include "lockstep/harness/internal/supervisor/listing.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/common/selection.h"
#include "lockstep/harness/internal/supervisor/report/json_text.h"

namespace lockstep::internal::inline supervisor {
namespace {

std::string Requirements(const std::vector<Judgement>& judgements) {
  return absl::StrJoin(
      judgements, ", ", [](std::string* out, const Judgement& each) {
        absl::StrAppend(out, R"({"topic": )", JsonString(each.demand.topic),
                        R"(, "needs": )", JsonString(each.demand.need),
                        R"(, "unmet": )",
                        each.lack ? JsonString(*each.lack) : "null", "}");
      });
}

std::string LineOf(const testing::TestInfo& test, const Case& test_case,
                   const Machine& machine) {
  const absl::StatusOr<std::vector<Judgement>> judgements =
      JudgeRequirements(machine, test_case);
  const bool has_ranks = test_case.world != nullptr && test_case.status.ok();
  const bool all_gpus = has_ranks && test_case.world->options.all_gpus;
  return absl::StrCat(
      R"(  {"name": )", JsonString(FullName(test)), R"(, "file": )",
      JsonString(test.file()), R"(, "line": )", test.line(), R"(, "ranks": )",
      has_ranks ? test_case.shape.size : 0, R"(, "all_gpus": )",
      all_gpus ? "true" : "false", R"(, "backend": )",
      has_ranks ? JsonString(CaseName(test_case.shape.backend)) : "null",
      R"(, "gpus": )", GpusFor(DemandsOf(test_case)), R"(, "requirements": [)",
      judgements.ok() ? Requirements(*judgements) : "", R"(], "error": )",
      judgements.ok() ? "null" : JsonString(judgements.status().message()),
      "}");
}

}  // namespace

std::string Listing(const Plan& plan, const Machine& machine) {
  std::vector<std::string> entries;
  for (const testing::TestSuite* suite : AllSuites()) {
    for (const testing::TestInfo* test : TestsOf(*suite)) {
      if (!test->should_run()) continue;
      entries.push_back(LineOf(*test, plan.CaseOf(*test), machine));
    }
  }
  return absl::StrCat("{\"tests\": [\n", absl::StrJoin(entries, ",\n"),
                      "\n]}\n");
}

}  // namespace lockstep::internal::inline supervisor
