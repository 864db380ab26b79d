#include "lockstep/check/internal/common/journal.h"

#include <random>
#include <string>

#include "gmock/gmock.h"

namespace lockstep::internal::inline check {
namespace {

TEST(Journal, KeepsTheLastEntriesOfEachRank) {
  const Fd file = *Journal::Create(2);
  Journal writer = *Journal::Map(file, 2);
  writer.Write(1, {.text = std::string(1000, 'x')});
  for (int64_t id = 0; id < 10000; ++id) writer.Write(0, {.id = id});

  const Journal reader = *Journal::Map(file, 2);
  const Journal::Page full = reader.Read(0);
  EXPECT_TRUE(full.cut);
  ASSERT_EQ(full.entries.size(), Journal::kEntriesPerRank);
  EXPECT_EQ(full.entries.front().id, 10000 - Journal::kEntriesPerRank);
  EXPECT_EQ(full.entries.back().id, 9999);
  EXPECT_FALSE(reader.Read(1).cut);
  EXPECT_EQ(reader.Read(1).entries.at(0).text,
            std::string(Journal::kMaxTextBytes, 'x'));
}

TEST(Journal, WorksAfterRandomOverwrites) {
  const Fd file = *SharedMemory::Create("small", 4096);
  Journal journal = *Journal::Map(file, 2);
  const SharedMemory memory = *SharedMemory::Map(file, 0);
  std::mt19937 random(3);
  for (int64_t round = 0; round < 3000; ++round) {
    for (int i = 0; i < 20; ++i)
      memory.data()[random() % memory.size()] = static_cast<char>(random());
    ASSERT_LE(journal.Read(0).entries.size(), 7);
    journal.Write(1, {.id = round});
    ASSERT_EQ(journal.Read(1).entries.back().id, round);
  }
}

}  // namespace
}  // namespace lockstep::internal::inline check
