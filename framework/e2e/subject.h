// Runs a test program as a user would, and reads what it reported.

#ifndef LOCKSTEP_E2E_SUBJECT_H_
#define LOCKSTEP_E2E_SUBJECT_H_

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "gmock/gmock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/process/exit_status.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::e2e {

using Arguments = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

struct Outcome {
  // Returns the kinds in the lines "[lockstep] <kind>: ...", in order.
  std::vector<std::string> Kinds() const;

  // Each returns the cases with a line such as "[       OK ] Name (3 ms)", in
  // order.
  std::vector<std::string> Passed() const;
  std::vector<std::string> Failed() const;
  std::vector<std::string> Skipped() const;

  int Count(std::string_view text) const;

  internal::ExitStatus status = internal::ExitStatus::Exited(0);
  std::string output;  // stdout and stderr.
};

void PrintTo(const Outcome& outcome, std::ostream* out);

testing::Matcher<const Outcome&> Exited(int code);
// Matches a program that exited with 1, and named exactly these causes.
testing::Matcher<const Outcome&> FailsWith(
    const std::vector<std::string>& kinds);
// Matches a program that exited with 0, ran at least one case, and named no
// cause.
testing::Matcher<const Outcome&> Passes();
testing::Matcher<const Outcome&> Says(const std::string& text);
testing::Matcher<const Outcome&> SaysLike(const std::string& regex);

// A test program that is running as a child process. It inherits none of our
// environment variables, and gets a temporary directory of its own. We adopt
// its orphans, so Finish() can tell whether it left anything behind.
class Subject {
 public:
  // `program` is in this package, or is a path.
  Subject(const std::string& program, const Arguments& arguments,
          Variables variables = {});

  pid_t pid() const { return pid_; }

  // Blocks until the output contains `text` or ends, and returns the output so
  // far.
  const std::string& AwaitOutput(std::string_view text);

  // Waits for the program to end. If several run side by side, call this on all
  // of them before calling Finish() on any.
  const Outcome& AwaitEnd();

  // Waits for the program to end, and fails the test if it left a process, a
  // temporary file or shared memory behind. `orphans` is the largest number of
  // processes whose parent was killed. They first get time to end by
  // themselves.
  Outcome Finish(int orphans = 0);

 private:
  bool ReadSome();

  internal::PrivateDir temporary_;
  pid_t pid_ = 0;
  internal::Fd pipe_;
  std::string output_;
  std::optional<Outcome> outcome_;
};

Outcome RunProgram(const std::string& program, const Arguments& arguments,
                   const Variables& variables = {});

// Returns a new temporary directory.
internal::PrivateDir NewDir();

std::string ReadFile(const std::filesystem::path& path);

// Writes an executable bash script, and creates the directories above it.
void WriteScript(const std::filesystem::path& path, std::string_view commands);

// Returns the absolute path of xmllint.
std::filesystem::path XmlLint();

// Evaluates `expression` with xmllint. Fails the test if the XML is not valid.
std::string XPath(const std::filesystem::path& xml,
                  const std::string& expression);

// A fixture for tests that run once with forked ranks and once with spawned
// ones.
class EachStartMethod : public testing::TestWithParam<std::string> {
 protected:
  static Outcome RunCases(const std::string& program, const std::string& filter,
                          Arguments arguments = {},
                          const Variables& variables = {});
};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LOCKSTEP_FOR_EACH_START_METHOD(fixture)                         \
  INSTANTIATE_TEST_SUITE_P(, fixture, testing::Values("fork", "spawn"), \
                           [](const auto& method) { return method.param; })

}  // namespace lockstep::e2e

#endif  // LOCKSTEP_E2E_SUBJECT_H_
