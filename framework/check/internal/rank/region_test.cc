#include "lockstep/check/internal/rank/region.h"

#include <algorithm>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::internal::inline check {
namespace {

constexpr size_t kBytes = 512;

struct View {
  Region region;
  std::set<int64_t> bytes;  // Worked out one element at a time.
};

View AnyView(std::string& memory, std::mt19937& random) {
  const auto below = [&](int limit) {
    return static_cast<int64_t>(random() % limit);
  };
  const int64_t element = int64_t{1} << below(3);
  const int64_t start = below(64);
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::set<int64_t> bytes;
  for (int64_t i = 0; i < element; ++i) bytes.insert(start + i);
  for (int64_t dimensions = below(4); dimensions > 0; --dimensions) {
    sizes.push_back(below(20) == 0 ? 0 : 1 + below(4));
    strides.push_back(below(10));
    std::set<int64_t> more;
    for (int64_t i = 0; i < sizes.back(); ++i) {
      for (const int64_t byte : bytes)
        more.insert(byte + i * strides.back() * element);
    }
    bytes = more;
  }
  return {Region(&memory[start], element, sizes, strides), bytes};
}

TEST(Region, OverlapsJustWhereAByteIsShared) {
  std::mt19937 random(1);
  std::string memory(kBytes, '.');
  for (int i = 0; i < 20'000; ++i) {
    const View a = AnyView(memory, random);
    const View b = AnyView(memory, random);
    ASSERT_EQ(
        a.region.Overlaps(b.region),
        std::ranges::any_of(
            a.bytes, [&](int64_t byte) { return b.bytes.contains(byte); }))
        << i;
  }
}

TEST(Region, TouchesAllItsBytesAndNoOthers) {
  std::mt19937 random(2);
  for (int i = 0; i < 5000; ++i) {
    std::string memory(kBytes, '.');
    std::string copy(kBytes, '-');
    const View view = AnyView(memory, random);

    const uint64_t before = view.region.CopyTo(copy.data());
    ASSERT_EQ(memory, std::string(kBytes, '.'));
    ASSERT_EQ(before, view.region.Checksum());
    const int64_t start = view.region.begin() - memory.data();
    for (int64_t byte = start; byte < std::ssize(memory); ++byte)
      ASSERT_EQ(copy[byte - start] == '.', view.bytes.contains(byte));

    ASSERT_EQ(view.region.CopyFrom(std::string(kBytes, '+').data()), before);
    for (int64_t byte = 0; byte < std::ssize(memory); ++byte)
      ASSERT_EQ(memory[byte] == '+', view.bytes.contains(byte));

    const uint64_t sum = view.region.Checksum();
    const auto byte = static_cast<int64_t>(random() % 128);
    memory[byte] = '!';
    ASSERT_EQ(view.region.Checksum() != sum, view.bytes.contains(byte));
  }
}

TEST(Region, MarksItsBytesInAnImageOfAnother) {
  std::mt19937 random(4);
  std::string memory(kBytes, '.');
  for (int i = 0; i < 5000; ++i) {
    const View view = AnyView(memory, random);
    const Region window = AnyView(memory, random).region;
    std::string image(window.extent(), 0);
    view.region.MarkIn(window, image.data());
    const int64_t start = window.begin() - memory.data();
    for (int64_t byte = 0; byte < window.extent(); ++byte)
      ASSERT_EQ(image[byte] == 1, view.bytes.contains(start + byte)) << i;
  }
}

TEST(Region, OfManyPiecesIsCopiedSummedAndRestoredWhole) {
  constexpr int64_t kElements = 50'001;
  std::mt19937 random(3);
  std::vector<uint32_t> values(kElements);
  std::ranges::generate(values, std::ref(random));
  const std::vector<uint32_t> before = values;
  std::vector<uint32_t> copy(kElements);
  char* const shadow = reinterpret_cast<char*>(copy.data());
  const Region region(values.data(), sizeof(uint32_t), {kElements}, {1});

  const uint64_t sum = region.CopyTo(shadow);
  EXPECT_EQ(sum, region.Checksum());
  EXPECT_TRUE(copy == before);
  for (int i = 0; i < 500; ++i) {
    uint32_t& value = values[i == 0 ? kElements - 1 : random() % kElements];
    const uint32_t bit = uint32_t{1} << random() % 32;
    value ^= bit;
    ASSERT_NE(region.Checksum(), sum) << i;
    value ^= bit;
  }
  std::ranges::fill(values, 0);
  EXPECT_NE(region.CopyFrom(shadow), sum);
  EXPECT_TRUE(values == before);
}

}  // namespace
}  // namespace lockstep::internal::inline check
