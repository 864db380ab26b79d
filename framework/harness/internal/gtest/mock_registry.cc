#include "lockstep/harness/internal/gtest/mock_registry.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "gmock/gmock.h"

namespace lockstep::internal::inline gtest {
namespace {

// The machine words of which a std::map consists in libstdc++.
enum Word { kComparator, kColour, kRoot, kFirst, kLast, kSize, kWords };
static_assert(sizeof(MockRegistry) == kWords * sizeof(uintptr_t));

using Words = absl::Span<const uintptr_t>;

bool registry_is_hidden = false;

// The search reads all static data, including the gaps between variables and
// the variables of other threads. Sanitizers must not report that.
[[gnu::no_sanitize("address", "thread")]] uintptr_t Peek(const uintptr_t* map,
                                                         Word word) {
  return map[word];
}

bool MayBeAMap(const uintptr_t* map) {
  constexpr uintptr_t kLowestNode = 1 << 16;
  return Peek(map, kSize) != 0 && Peek(map, kSize) < UINT32_MAX &&
         std::ranges::all_of(
             std::array{kRoot, kFirst, kLast},
             [&](Word word) {
               return Peek(map, word) >= kLowestNode &&
                      Peek(map, word) % alignof(void*) == 0;
             });
}

// A mock that has an entry in the registry for as long as it lives. The entry
// must not stay there: a global mock may be destroyed after the registry, and
// that is harmless only if the registry was empty.
class MarkerMock {
 public:
  // `number` serves as the mock's address. A small one is below that of any
  // real mock, and so comes first in the registry.
  explicit MarkerMock(uintptr_t number)
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      : key_(reinterpret_cast<const void*>(number)) {
    method_.RegisterOwner(key_);
    testing::Mock::AllowLeak(key_);
  }

  const void* key() const { return key_; }

 private:
  const void* const key_;
  testing::internal::FunctionMocker<void()> method_;
};

// Returns the parts of `data` that are resident in memory. The registry is in
// one of them, as gMock has just written to it. The other parts may be huge, or
// have guard pages.
std::vector<Words> ResidentParts(Words data) {
  const size_t page = getpagesize() / sizeof(uintptr_t);
  const size_t before =
      reinterpret_cast<uintptr_t>(data.data()) / sizeof(uintptr_t) % page;
  const size_t words = before + data.size();
  std::vector<unsigned char> resident((words + page - 1) / page);
  if (mincore(const_cast<uintptr_t*>(data.data() - before),
              words * sizeof(uintptr_t), resident.data()) != 0) {
    return {data};
  }
  std::vector<Words> parts;
  size_t begin = 0;
  for (size_t i = 0; i < resident.size(); ++i) {
    if ((resident[i] & 1) != 0) continue;
    if (const size_t end = std::max(i * page, before) - before; end > begin)
      parts.push_back(data.subspan(begin, end - begin));
    begin = ((i + 1) * page) - before;
  }
  if (begin < data.size()) parts.push_back(data.subspan(begin));
  return parts;
}

const MockRegistry* FindRegistryIn(Words data) {
  struct Candidate {
    const uintptr_t* map;
    uintptr_t size;
    uintptr_t first;
  };
  std::vector<Candidate> candidates;
  for (const Words part : ResidentParts(data)) {
    for (size_t i = 0; i + kWords <= part.size(); ++i) {
      if (const uintptr_t* map = &part[i]; MayBeAMap(map))
        candidates.push_back({map, Peek(map, kSize), Peek(map, kFirst)});
    }
  }
  const MarkerMock lowest(1);
  for (const auto& [map, size, first] : candidates) {
    if (Peek(map, kSize) != size + 1 || Peek(map, kFirst) == first) continue;
    const auto* found = reinterpret_cast<const MockRegistry*>(map);
    const auto& [first_key, state] = *found->begin();
    if (first_key == lowest.key() && state.line == -1 && state.leakable)
      return found;
  }
  return nullptr;
}

// A callback for dl_iterate_phdr() that adds the writable segments of `file` to
// `all`. Those of the file that contains gMock's code go first.
int AddWritableData(dl_phdr_info* file, size_t /*size*/, void* all) {
  auto& data = *static_cast<std::vector<Words>*>(all);
  const auto segments = absl::MakeSpan(file->dlpi_phdr, file->dlpi_phnum);
  const uintptr_t gmock =
      reinterpret_cast<uintptr_t>(&testing::Mock::AllowLeak) - file->dlpi_addr;
  const bool has_gmock = std::ranges::any_of(segments, [&](const auto& each) {
    return each.p_type == PT_LOAD && gmock - each.p_vaddr < each.p_memsz;
  });
  for (const auto& segment : segments) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    const uintptr_t begin = file->dlpi_addr + segment.p_vaddr;
    const uintptr_t before = begin % sizeof(uintptr_t);
    data.emplace(has_gmock ? data.begin() : data.end(),
                 // NOLINTNEXTLINE(performance-no-int-to-ptr)
                 reinterpret_cast<const uintptr_t*>(begin - before),
                 (before + segment.p_memsz) / sizeof(uintptr_t));
  }
  return 0;
}

const MockRegistry* SearchStaticData() {
  // The search passes over empty maps.
  const MarkerMock so_that_it_is_not_empty(2);
  std::vector<Words> data;
  if (!registry_is_hidden) dl_iterate_phdr(AddWritableData, &data);
  for (const Words words : data) {
    if (const MockRegistry* registry = FindRegistryIn(words)) return registry;
  }
  return nullptr;
}

}  // namespace

const MockRegistry* FindMockRegistry() {
  static const MockRegistry* const registry = SearchStaticData();
  return registry;
}

void HideMockRegistryForTesting() { registry_is_hidden = true; }

}  // namespace lockstep::internal::inline gtest
