// Tests the timeline by reading it as a trace viewer would.

#include <set>
#include <string>
#include <vector>

#include "lockstep/e2e/subject.h"
#include "nlohmann/json.hpp"

namespace lockstep::e2e {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;

class Timeline : public testing::Test {
 protected:
  Outcome Record(const std::string& program, const std::string& test,
                 Arguments arguments = {}) {
    path_ = dir_.path() / test / "timeline.json";
    arguments.push_back("--gtest_filter=" + test);
    return RunProgram(program, arguments,
                      {{"TEST_UNDECLARED_OUTPUTS_DIR", dir_.path()}});
  }

  bool Exists() const { return std::filesystem::exists(path_); }
  json Events() const { return json::parse(ReadFile(path_))["traceEvents"]; }

  // Returns "<rank> <name>" for each event of that phase and category.
  std::vector<std::string> Names(const std::string& phase,
                                 const std::string& category) const {
    std::vector<std::string> names;
    for (const json& event : Events()) {
      if (event["ph"] == phase && event["cat"] == category)
        names.push_back(Name(event));
    }
    return names;
  }

  // Returns, for each flow, the spans that it links.
  std::vector<std::set<std::string>> Links() const {
    const json events = Events();
    std::map<int, std::set<std::string>> by_id;
    for (const json& flow : events) {
      for (const json& span : events) {
        if (flow.contains("id") && span["ph"] == "X" &&
            span["tid"] == flow["tid"] && span["ts"] == flow["ts"]) {
          by_id[flow["id"]].insert(Name(span));
        }
      }
    }
    std::vector<std::set<std::string>> links;
    links.reserve(by_id.size());
    for (const auto& [id, names] : by_id) links.push_back(names);
    return links;
  }

 private:
  static std::string Name(const json& event) {
    return std::to_string(event["pid"].get<int>() - 1) + " " +
           event["name"].get<std::string>();
  }

  const internal::PrivateDir dir_ = NewDir();
  std::filesystem::path path_;
};

TEST_F(Timeline, OfAPassingTestIsWrittenOnlyOnRequest) {
  EXPECT_THAT(
      Record("timing_subject", "Correct.Meets", {"--lockstep_timeline"}),
      AllOf(Passes(), Says("timeline: Correct.Meets/timeline.json")));
  EXPECT_THAT(Names("X", "step"),
              testing::IsSupersetOf({"0 the test body", "1 the test body"}));
  EXPECT_THAT(Links(), testing::Contains(ElementsAre("0 Sync()", "1 Sync()")));
  EXPECT_THAT(Events().dump(), testing::Not(HasSubstr("never ended")));
  EXPECT_THAT(Record("timing_subject", "Correct.Meets"), Passes());
  EXPECT_FALSE(Exists());
}

TEST_F(Timeline, MarksFaultsAndFailuresAndOutlivesARank) {
  EXPECT_THAT(Record("timing_subject", "Wrong.AfterAKill"),
              FailsWith({"assertion"}));
  EXPECT_THAT(Names("i", "fault"),
              ElementsAre(R"(1 INJECTED: kill rank 1 at point ""end"\xff")"));
  EXPECT_THAT(Names("X", "fault"), testing::IsEmpty());
  EXPECT_THAT(Names("i", "failure"),
              ElementsAre(StartsWith("0 FAILED: assertion")));
  EXPECT_THAT(Names("X", "barrier"), testing::Contains("1 Sync()"));
}

TEST_F(Timeline, ShowsTheHoldThatMatters) {
  Record("timing_subject", "Race.Explored");
  EXPECT_THAT(Names("X", "hold"),
              ElementsAre(StartsWith("1 HELD: rank 1 is late")));
}

TEST_F(Timeline, LinksCallsThatMetAndMarksThoseThatWentWrong) {
  EXPECT_THAT(Record("gloo_subject", "Timeline.EndsInAMismatch"),
              FailsWith({"collective-mismatch"}));
  EXPECT_THAT(Names("X", "call,failure"),
              UnorderedElementsAre("0 FAILED: allreduce float32[1] SUM",
                                   "1 FAILED: allreduce float32[2] SUM"));
  EXPECT_THAT(
      Links(),
      AllOf(Contains(ElementsAre("0 allreduce float32[4] SUM",
                                 "1 allreduce float32[4] SUM")),
            Contains(ElementsAre(HasSubstr("0 send"), HasSubstr("1 recv")))));
}

}  // namespace
}  // namespace lockstep::e2e
