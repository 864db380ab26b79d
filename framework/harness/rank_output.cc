#include "lockstep/harness/rank_output.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lockstep/process/text.h"

namespace lockstep::internal {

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
  if (!log_.valid()) {
    std::error_code ignored;
    std::filesystem::create_directories(options_.log.parent_path(), ignored);
    log_ = Fd(open(options_.log.c_str(),
                   O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!log_.valid()) status = absl::ErrnoToStatus(errno, "cannot open");
  }
  const size_t room = kLogBytes - total_bytes_;
  if (status.ok()) status = WriteAll(log_.get(), bytes.substr(0, room));
  if (!status.ok()) {
    log_problem_ = absl::StrCat(options_.log.native(), ": ", status.message());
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

}  // namespace lockstep::internal
