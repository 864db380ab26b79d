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

class RankOutput {
 public:
  // What an excerpt holds at most, and what a log does.
  static constexpr size_t kExcerptBytes = size_t{16} * 1024;
  static constexpr size_t kLogBytes = size_t{64} << 20;

  struct Options {
    int rank = 0;
    // Made at the first byte. Added to if it exists. Empty for none.
    std::filesystem::path log;
    // Whether to print each line at once, after "[rank N] ".
    bool live = false;
  };

  explicit RankOutput(Options options) : options_(std::move(options)) {}

  void Append(std::string_view bytes);

  // Prints a last line that has no end.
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

// Where the log of a rank of `test`, such as "Suite.Name/2ranks", belongs.
std::filesystem::path LogPath(const std::filesystem::path& output_dir,
                              std::string_view test, int rank);

// How long the logs of a test were at one moment.
class LogBookmark {
 public:
  // `output_dir` may be empty, for no logs.
  LogBookmark(const std::filesystem::path& output_dir, std::string_view test,
              int world_size);

  // Drops what has been added since.
  void Rewind() const;

 private:
  std::vector<std::pair<std::filesystem::path, std::uintmax_t>> sizes_;
};

// Beside the logs.
std::filesystem::path TimelinePath(const std::filesystem::path& output_dir,
                                   std::string_view test);

// Makes the folders above it too. Leaves no file if it fails.
absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::string_view bytes);

}  // namespace lockstep::internal::inline report

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_RANK_OUTPUT_H_
