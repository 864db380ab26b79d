#include "lockstep/check/internal/common/shared_call_table.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <random>

#include "gmock/gmock.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {
namespace {

using ::testing::ElementsAre;

constexpr size_t kBytes = size_t{1} << 20;

class SharedCallTableTest : public testing::Test {
 protected:
  const Fd file_ = *SharedCallTable::Create(kBytes);
  SharedCallTable table_ = *SharedCallTable::Map(file_);
};

TEST_F(SharedCallTableTest, IsAMapOfQueues) {
  std::mt19937 random(1);
  std::map<uint64_t, std::deque<std::string>> model;
  SharedCallTable::Access access(table_);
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
    for (const SharedCallTable::Id id : access.All(key))
      found.emplace_back(access.Bytes(id));
    ASSERT_EQ(found, queue);
    ASSERT_EQ(access.First(key), queue.empty() ? 0 : access.All(key)[0]);
  }
}

TEST_F(SharedCallTableTest, SaysWhenItIsFullAndReusesRoom) {
  SharedCallTable::Access access(table_);
  const std::string bytes(1000, 'x');
  size_t count = 0;
  while (access.Add(1, bytes) != 0) ++count;
  EXPECT_GT(count, kBytes / 1024 * 9 / 10);
  access.Remove(access.First(1));
  EXPECT_NE(access.Add(2, bytes), 0);
  EXPECT_EQ(access.Add(2, bytes), 0);
}

TEST_F(SharedCallTableTest, OutlivesAProcessThatDiesWithItsLock) {
  if (const pid_t child = fork(); child != 0) {
    waitpid(child, nullptr, 0);
  } else {
    SharedCallTable own = *SharedCallTable::Map(file_);
    SharedCallTable::Access access(own);
    access.Add(1, "last words");
    _exit(0);
  }
  EXPECT_EQ(table_.version() % 2, 1);
  SharedCallTable::Access(table_).Add(1, "next");
  EXPECT_EQ(table_.version() % 2, 0);
  EXPECT_THAT(table_.ReadAll(), ElementsAre("last words", "next"));
}

TEST_F(SharedCallTableTest, CanBeReadAfterRandomOverwrites) {
  constexpr int kRanks = 2;
  {
    SharedCallTable::Access access(table_);
    access.Add(0, ToTableEntry(TableEntryType::kGroup,
                               GroupEntry{7, "world", {0, 1}}));
    for (int i = 0; i < 100; ++i) {
      access.Add(i % 9, ToTableEntry(TableEntryType::kOpenCall,
                                     Call{.group = 7, .rank = 1}));
    }
  }
  ASSERT_EQ(CallTableSnapshot::Parse(table_.ReadAll(), kRanks).open.size(),
            100);
  const size_t used = table_.bytes_in_use();
  auto* const memory = static_cast<char*>(
      mmap(nullptr, used, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0));
  const std::string intact(memory, used);
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    intact.copy(memory, used);
    for (int i = 0; i < 200; ++i)
      memory[random() % used] = static_cast<char>(random());
    const CallTableSnapshot snapshot =
        CallTableSnapshot::Parse(table_.ReadAll(), kRanks);
    for (const Call& call : snapshot.open) {
      ASSERT_TRUE(call.rank >= 0 && call.rank < kRanks);
      ASSERT_TRUE(snapshot.groups.contains(call.group));
    }
  }
  munmap(memory, used);
}

TEST_F(SharedCallTableTest, NoticesAnyChangeToAnEntryAlsoAfterItsRemoval) {
  const SharedMemory memory = *SharedMemory::Map(file_, 0);
  const SharedCallTable::Id id =
      SharedCallTable::Access(table_).Add(1, "a record");
  ASSERT_TRUE(table_.ReadConsistent().ok());
  const size_t start =
      std::string_view(memory.data(), memory.size()).find("a record");
  for (size_t i = start; i < start + 8; ++i) {
    ++memory.data()[i];
    EXPECT_TRUE(absl::IsDataLoss(table_.ReadConsistent().status()));
    --memory.data()[i];
  }
  ++memory.data()[start];
  SharedCallTable::Access(table_).Remove(id);
  EXPECT_TRUE(absl::IsDataLoss(table_.ReadConsistent().status()));
}

}  // namespace
}  // namespace lockstep::internal::inline check
