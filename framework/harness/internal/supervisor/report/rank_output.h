// Keeps what one rank prints.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_RANK_OUTPUT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_RANK_OUTPUT_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline report {

// Keeps the end of the output in memory for the report. It can also write all
// of it to a log, and print it line by line as it arrives.
class RankOutput {
 public:
  // The size limits of the excerpt in a report, and of a log file.
  static constexpr size_t kExcerptBytes = size_t{16} * 1024;
  static constexpr size_t kLogBytes = size_t{64} << 20;

  struct Options {
    int rank = 0;
    // The log is created at the first byte, or appended to if it exists. An
    // empty path means that there is no log.
    std::filesystem::path log;
    // Whether to print each line at once, after "[rank N] ".
    bool live = false;
  };

  explicit RankOutput(Options options) : options_(std::move(options)) {}

  void Append(std::string_view bytes);

  // Prints the last line if it has no newline.
  void Finish();

  OutputExcerpt Excerpt() const;

 private:
  void WriteLog(std::string_view bytes);
  void PrintLive(size_t bytes);

  Options options_;
  size_t total_bytes_ = 0;
  std::string tail_;
  std::string unprinted_;
  Fd log_;
  std::string log_problem_;
};

// Returns the path of the log of a rank of `test`, such as "Suite.Name/2ranks".
std::filesystem::path LogPath(const std::filesystem::path& output_dir,
                              std::string_view test, int rank);

// Remembers the sizes of a test's logs, so that exploring keeps only its last
// run.
class LogBookmark {
 public:
  // `output_dir` may be empty, for no logs.
  LogBookmark(const std::filesystem::path& output_dir, std::string_view test,
              int world_size);

  // Truncates the logs to those sizes.
  void Rewind() const;

 private:
  std::vector<std::pair<std::filesystem::path, std::uintmax_t>> sizes_;
};

// Returns the path of the timeline, which is beside the logs.
std::filesystem::path TimelinePath(const std::filesystem::path& output_dir,
                                   std::string_view test);

// Creates the directory, and fails unless a file can be made in it.
absl::Status PrepareOutputDir(const std::filesystem::path& output_dir);

// Writes the file, and creates the directories above it. Leaves no file on
// failure.
absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::string_view bytes);

}  // namespace lockstep::internal::inline report

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_RANK_OUTPUT_H_
