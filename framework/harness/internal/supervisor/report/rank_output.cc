#include "lockstep/harness/internal/supervisor/report/rank_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline report {
namespace {

absl::Status Open(const std::filesystem::path& path, int flags, Fd& file) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  file = Fd(open(path.c_str(), flags | O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  return file.valid() ? absl::OkStatus()
                      : absl::ErrnoToStatus(errno, "cannot open");
}

}  // namespace

void RankOutput::Append(std::string_view bytes) {
  if (!options_.log.empty() && log_problem_.empty()) WriteLog(bytes);
  total_bytes_ += bytes.size();
  tail_ += bytes;
  if (tail_.size() > kExcerptBytes) {
    tail_.erase(0, tail_.size() - kExcerptBytes);
  }

  if (!options_.live) return;
  unprinted_ += bytes;
  PrintLive(unprinted_.rfind('\n') + 1);
  if (unprinted_.size() > kExcerptBytes) Finish();
}

void RankOutput::Finish() { PrintLive(unprinted_.size()); }

OutputExcerpt RankOutput::Excerpt() const {
  std::vector<std::string> notes;
  if (total_bytes_ > tail_.size()) {
    notes.push_back(absl::StrCat("the last ", tail_.size(), " of ",
                                 total_bytes_, " bytes"));
    notes.push_back(options_.log.empty()
                        ? "--lockstep_output_dir keeps more"
                        : absl::StrCat("see ", options_.log.filename().native(),
                                       " in the test's outputs"));
  }
  if (!log_problem_.empty()) notes.push_back(log_problem_);
  return {.text = tail_, .note = absl::StrJoin(notes, "; ")};
}

void RankOutput::WriteLog(std::string_view bytes) {
  absl::Status status;
  if (!log_.valid()) status = Open(options_.log, O_APPEND, log_);
  const size_t room = kLogBytes - total_bytes_;
  if (status.ok()) status = WriteAll(log_.get(), bytes.substr(0, room));
  if (!status.ok()) {
    log_problem_ = absl::StrCat(options_.log.native(), ": ", status.message());
    // A test that passes has no report that could say so.
    std::puts(Printable(absl::StrCat("Note: the log of rank ", options_.rank,
                                     " is incomplete: ", log_problem_))
                  .c_str());
  } else if (bytes.size() > room) {
    log_problem_ = absl::StrCat("the log is cut at ", kLogBytes >> 20, " MiB");
    WriteAll(log_.get(), absl::StrCat("\n[", log_problem_, "]\n"))
        .IgnoreError();
  }
}

void RankOutput::PrintLive(size_t bytes) {
  if (bytes == 0) return;
  const std::string text =
      PrefixLines(std::string_view(unprinted_).substr(0, bytes),
                  absl::StrCat("[rank ", options_.rank, "] "));
  unprinted_.erase(0, bytes);
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

std::filesystem::path LogPath(const std::filesystem::path& output_dir,
                              std::string_view test, int rank) {
  std::filesystem::path path = output_dir;
  for (const std::string_view part :
       absl::StrSplit(test, '/', absl::SkipEmpty())) {
    path /= part == ".." ? "__" : part;
  }
  return path / absl::StrCat("rank", rank, ".log");
}

LogBookmark::LogBookmark(const std::filesystem::path& output_dir,
                         std::string_view test, int world_size) {
  for (int rank = 0; rank < world_size && !output_dir.empty(); ++rank) {
    const std::filesystem::path log = LogPath(output_dir, test, rank);
    std::error_code missing;
    const std::uintmax_t size = std::filesystem::file_size(log, missing);
    sizes_.emplace_back(log, missing ? 0 : size);
  }
}

void LogBookmark::Rewind() const {
  std::error_code ignored;
  for (const auto& [log, size] : sizes_)
    std::filesystem::resize_file(log, size, ignored);
}

std::filesystem::path TimelinePath(const std::filesystem::path& output_dir,
                                   std::string_view test) {
  return LogPath(output_dir, test, 0).replace_filename("timeline.json");
}

absl::Status PrepareOutputDir(const std::filesystem::path& output_dir) {
  std::error_code error;
  std::filesystem::create_directories(output_dir, error);
  std::string probe = output_dir / ".lockstep-XXXXXX";
  if (!error && Fd(mkostemp(probe.data(), O_CLOEXEC)).valid()) {
    unlink(probe.c_str());
    return absl::OkStatus();
  }
  const int number = error ? error.value() : errno;
  return absl::ErrnoToStatus(
      number, "cannot write to the output directory " + output_dir.native());
}

absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::string_view bytes) {
  Fd file;
  LOCKSTEP_RETURN_IF_ERROR(Open(path, O_TRUNC, file));
  absl::Status status = WriteAll(file.get(), bytes);
  if (std::error_code ignored; !status.ok())
    std::filesystem::remove(path, ignored);
  return status;
}

}  // namespace lockstep::internal::inline report
