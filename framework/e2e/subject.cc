#include "lockstep/e2e/subject.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "absl/log/absl_check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using internal::ExitStatus;
using ::testing::AllOf;
using ::testing::Field;
using ::testing::IsEmpty;
using ::testing::Property;

std::vector<std::string> CasesMarked(std::string_view output,
                                     std::string_view mark) {
  std::vector<std::string> names;
  for (std::string_view line : absl::StrSplit(output, '\n')) {
    if (absl::ConsumePrefix(&line, mark) && line.ends_with(" ms)")) {
      names.emplace_back(line.substr(0, line.find_first_of(" ,")));
    }
  }
  return names;
}

std::vector<char*> Pointers(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(),
                         [](std::string& text) { return text.data(); });
  return pointers;
}

// Outside a sandbox, /dev/shm is shared with other programs.
bool HasOwnSharedMemory() {
  static const bool own =
      std::getenv("TEST_TARGET") != nullptr &&
      absl::StrContains(fs::current_path().native(), "/linux-sandbox/") &&
      fs::is_empty("/dev/shm");
  return own;
}

}  // namespace

std::vector<std::string> Outcome::Kinds() const {
  std::vector<std::string> kinds;
  for (std::string_view line : absl::StrSplit(output, '\n')) {
    if (absl::ConsumePrefix(&line, "[lockstep] ")) {
      kinds.emplace_back(line.substr(0, line.find(':')));
    }
  }
  return kinds;
}

std::vector<std::string> Outcome::Passed() const {
  return CasesMarked(output, "[       OK ] ");
}

std::vector<std::string> Outcome::Failed() const {
  return CasesMarked(output, "[  FAILED  ] ");
}

std::vector<std::string> Outcome::Skipped() const {
  return CasesMarked(output, "[  SKIPPED ] ");
}

int Outcome::Count(std::string_view text) const {
  const std::vector<std::string_view> parts = absl::StrSplit(output, text);
  return static_cast<int>(parts.size()) - 1;
}

void PrintTo(const Outcome& outcome, std::ostream* out) {
  *out << "a program that " << outcome.status.ToString() << " and printed:\n"
       << outcome.output.substr(0, 20000);
}

testing::Matcher<const Outcome&> Exited(int code) {
  return Field("status", &Outcome::status, ExitStatus::Exited(code));
}

testing::Matcher<const Outcome&> FailsWith(
    const std::vector<std::string>& kinds) {
  return AllOf(Exited(1), Property("kinds", &Outcome::Kinds, kinds));
}

testing::Matcher<const Outcome&> Passes() {
  return AllOf(Exited(0), Property("kinds", &Outcome::Kinds, IsEmpty()),
               Says("[       OK ] "));
}

testing::Matcher<const Outcome&> Says(const std::string& text) {
  return testing::ResultOf(
      absl::StrCat("the count of \"", text, "\""),
      [text](const Outcome& outcome) { return outcome.Count(text); },
      testing::Gt(0));
}

testing::Matcher<const Outcome&> SaysLike(const std::string& regex) {
  return Field("output", &Outcome::output, testing::ContainsRegex(regex));
}

Subject::Subject(const std::string& program, const Arguments& arguments,
                 Variables variables)
    : temporary_(NewDir()) {
  HasOwnSharedMemory();
  // What the program leaves behind becomes our child.
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  Arguments words = {
      absl::StrContains(program, '/') ? program : "framework/e2e/" + program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  variables.try_emplace("TMPDIR", temporary_.path());
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) {
    entries.push_back(absl::StrCat(name, "=", value));
  }

  internal::Pipe pipe = internal::MakePipe().value();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_adddup2(&actions, pipe.write_end.get(), stream);
  }
  // Reset the signals, because a shell's background job has SIGINT ignored.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  const int error =
      posix_spawn(&pid_, words[0].c_str(), &actions, &attributes,
                  Pointers(words).data(), Pointers(entries).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  ABSL_CHECK_EQ(error, 0) << "cannot start " << words[0];
  pipe_ = std::move(pipe.read_end);
}

bool Subject::ReadSome() {
  char buffer[64 * 1024];
  const ssize_t size =
      TEMP_FAILURE_RETRY(read(pipe_.get(), buffer, sizeof(buffer)));
  if (size > 0) output_.append(buffer, size);
  return size > 0;
}

const std::string& Subject::AwaitOutput(std::string_view text) {
  while (!absl::StrContains(output_, text) && ReadSome()) {
  }
  return output_;
}

const Outcome& Subject::AwaitEnd() {
  if (outcome_) return *outcome_;
  while (ReadSome()) {
  }
  int status = 0;
  waitpid(pid_, &status, 0);
  return outcome_.emplace(
      Outcome{.status = ExitStatus::FromWaitStatus(status), .output = output_});
}

Outcome Subject::Finish(int orphans) {
  Outcome outcome = AwaitEnd();
  for (int i = 0; i < orphans; ++i) wait(nullptr);
  // Beside plain tests the fork servers are orphans. They must have ended.
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
  const std::vector<pid_t> left = internal::ChildrenOf(getpid());
  EXPECT_THAT(left, IsEmpty()) << "processes were left behind";
  for (const pid_t pid : left) {
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }
  EXPECT_TRUE(fs::is_empty(temporary_.path())) << "files were left behind";
  if (HasOwnSharedMemory()) {
    EXPECT_TRUE(fs::is_empty("/dev/shm")) << "shared memory was left behind";
  }
  return outcome;
}

Outcome RunProgram(const std::string& program, const Arguments& arguments,
                   const Variables& variables) {
  return Subject(program, arguments, variables).Finish();
}

internal::PrivateDir NewDir() { return internal::PrivateDir::Make().value(); }

std::string ReadFile(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void WriteScript(const fs::path& path, std::string_view commands) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << "#!/usr/bin/env bash\n" << commands << '\n';
  fs::permissions(path, fs::perms::owner_all);
}

fs::path XmlLint() {
  // Bzlmod puts a prefix before the repository's name.
  for (const fs::path& repository : fs::directory_iterator("..")) {
    if (repository.native().ends_with("lockstep_report_parsers"))
      return fs::absolute(repository / "xmllint");
  }
  ADD_FAILURE() << "xmllint is not among the runfiles";
  return "xmllint";
}

std::string XPath(const fs::path& xml, const std::string& expression) {
  const Outcome outcome =
      RunProgram(XmlLint(), {"--huge", "--xpath", expression, xml});
  EXPECT_TRUE(outcome.status.ok()) << outcome.output;
  return std::string(absl::StripAsciiWhitespace(outcome.output));
}

Outcome EachStartMethod::RunCases(const std::string& program,
                                  const std::string& filter,
                                  Arguments arguments,
                                  const Variables& variables) {
  arguments.push_back("--gtest_filter=" + filter);
  arguments.push_back("--lockstep_start=" + GetParam());
  return RunProgram(program, arguments, variables);
}

}  // namespace lockstep::e2e
