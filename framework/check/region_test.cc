#include "lockstep/check/region.h"

#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::internal {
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

    view.region.CopyTo(copy.data());
    view.region.Fill();
    for (int64_t byte = 0; byte < std::ssize(memory); ++byte) {
      ASSERT_EQ(memory[byte] != '.', view.bytes.contains(byte));
    }
    view.region.CopyFrom(copy.data());
    ASSERT_EQ(memory, std::string(kBytes, '.'));

    const uint32_t sum = view.region.Checksum();
    const auto byte = static_cast<int64_t>(random() % 128);
    memory[byte] = '!';
    ASSERT_EQ(view.region.Checksum() != sum, view.bytes.contains(byte));
  }
}

}  // namespace
}  // namespace lockstep::internal
