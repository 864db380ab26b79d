#include "lockstep/harness/late_checker.h"

#include <stdexcept>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"

namespace lockstep::internal {

LateChecker::LateChecker(int world_size, Fd file, Board board)
    : world_size_(world_size),
      file_(std::move(file)),
      board_(std::move(board)) {}

absl::StatusOr<std::unique_ptr<LateChecker>> LateChecker::Make(int world_size) {
  absl::StatusOr<Fd> file = Board::Create();
  if (!file.ok()) return file.status();
  absl::StatusOr<Board> board = Board::Map(*file);
  if (!board.ok()) return board.status();
  return absl::WrapUnique(
      new LateChecker(world_size, *std::move(file), *std::move(board)));
}

absl::StatusOr<std::vector<Problem>> LateChecker::Take(int rank,
                                                       std::string_view bytes) {
  if (!recorders_.contains(rank)) {
    absl::StatusOr<Board> board = Board::Map(file_);
    if (!board.ok()) return board.status();
    recorders_.try_emplace(rank, *std::move(board), rank, world_size_,
                           [this](const Problem& problem) {
                             // Here it is too late to keep a call from a failed
                             // group.
                             if (!problem.echo) problems_.push_back(problem);
                           });
  }
  const auto damaged = [&] {
    return absl::DataLossError(
        absl::StrCat("rank ", rank, " sent a damaged record of a call"));
  };
  const std::optional<Act> act = FromBytes<Act>(bytes);
  if (!act) return damaged();
  try {
    recorders_.at(rank).Replay(*act);
  } catch (const RefusedCall& /*reported*/) {
    return std::exchange(problems_, {});
  } catch (const std::out_of_range&) {
    return damaged();
  }
  return std::exchange(problems_, {});
}

}  // namespace lockstep::internal
