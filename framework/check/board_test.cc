#include "lockstep/check/board.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <random>

#include "gmock/gmock.h"
#include "lockstep/check/records.h"

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;

constexpr size_t kBytes = size_t{1} << 20;

class BoardTest : public testing::Test {
 protected:
  const Fd file_ = *Board::Create(kBytes);
  Board board_ = *Board::Map(file_);
};

TEST_F(BoardTest, IsAMapOfQueues) {
  std::mt19937 random(1);
  std::map<uint64_t, std::deque<std::string>> model;
  Board::Access access(board_);
  for (int i = 0; i < 20'000; ++i) {
    // Many of these share a bucket.
    const uint64_t key = random() % 4 + random() % 4 * 4096;
    std::deque<std::string>& queue = model[key];
    if (random() % 8 >= queue.size()) {
      queue.emplace_back(random() % 300, static_cast<char>(i));
      ASSERT_NE(access.Add(key, queue.back()), 0);
    } else {
      const auto index = static_cast<int64_t>(random() % queue.size());
      access.Remove(access.All(key).at(index));
      queue.erase(queue.begin() + index);
    }
    std::deque<std::string> found;
    for (const Board::Id id : access.All(key))
      found.emplace_back(access.Bytes(id));
    ASSERT_EQ(found, queue);
    ASSERT_EQ(access.First(key), queue.empty() ? 0 : access.All(key)[0]);
  }
}

TEST_F(BoardTest, SaysWhenItIsFullAndReusesRoom) {
  Board::Access access(board_);
  const std::string bytes(1000, 'x');
  size_t count = 0;
  while (access.Add(1, bytes) != 0) ++count;
  EXPECT_GT(count, kBytes / 1024 * 9 / 10);
  access.Remove(access.First(1));
  EXPECT_NE(access.Add(2, bytes), 0);
  EXPECT_EQ(access.Add(2, bytes), 0);
}

TEST_F(BoardTest, OutlivesAProcessThatDiesWithItsLock) {
  if (const pid_t child = fork(); child != 0) {
    waitpid(child, nullptr, 0);
  } else {
    Board own = *Board::Map(file_);
    Board::Access access(own);
    access.Add(1, "last words");
    _exit(0);
  }
  EXPECT_EQ(board_.version() % 2, 1);
  Board::Access(board_).Add(1, "next");
  EXPECT_EQ(board_.version() % 2, 0);
  EXPECT_THAT(board_.ReadAll(), ElementsAre("last words", "next"));
}

TEST_F(BoardTest, CanBeReadWhateverIsScribbledOverIt) {
  constexpr int kRanks = 2;
  {
    Board::Access access(board_);
    access.Add(0, ToRecord(Record::kGroup, GroupRecord{7, "world", {0, 1}}));
    for (int i = 0; i < 100; ++i) {
      access.Add(i % 9,
                 ToRecord(Record::kOpenCall, Call{.group = 7, .rank = 1}));
    }
  }
  ASSERT_EQ(Records::Parse(board_.ReadAll(), kRanks).open.size(), 100);
  const size_t used = board_.bytes_in_use();
  auto* const memory = static_cast<char*>(
      mmap(nullptr, used, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0));
  const std::string intact(memory, used);
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    intact.copy(memory, used);
    for (int i = 0; i < 200; ++i)
      memory[random() % used] = static_cast<char>(random());
    const Records records = Records::Parse(board_.ReadAll(), kRanks);
    for (const Call& call : records.open) {
      ASSERT_TRUE(call.rank >= 0 && call.rank < kRanks);
      ASSERT_TRUE(records.groups.contains(call.group));
    }
  }
  munmap(memory, used);
}

TEST_F(BoardTest, NoticesAnyChangeToARecordAlsoAfterItsRemoval) {
  const SharedMemory memory = *SharedMemory::Map(file_, 0);
  const Board::Id id = Board::Access(board_).Add(1, "a record");
  ASSERT_TRUE(board_.ReadAtRest().ok());
  const size_t start =
      std::string_view(memory.data(), memory.size()).find("a record");
  for (size_t i = start; i < start + 8; ++i) {
    ++memory.data()[i];
    EXPECT_TRUE(absl::IsDataLoss(board_.ReadAtRest().status()));
    --memory.data()[i];
  }
  ++memory.data()[start];
  Board::Access(board_).Remove(id);
  EXPECT_TRUE(absl::IsDataLoss(board_.ReadAtRest().status()));
}

}  // namespace
}  // namespace lockstep::internal
