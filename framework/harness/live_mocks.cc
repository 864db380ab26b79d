// gMock keeps its living mocks in a static map that no header names, and that
// a stripped library has no symbol for. So we add an entry to it, and look for
// the map in the program's data that has grown by just that.

#include "lockstep/harness/live_mocks.h"

#include <link.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"

namespace lockstep::internal {
namespace {

// The beginning of gMock's MockObjectState.
struct StateMirror {
  const char* file;
  int line;
  std::string suite;
  std::string test;
  bool leakable;
};
using Registry = std::map<const void*, StateMirror>;

// The words of a std::map.
enum Word { kComparator, kColour, kRoot, kFirst, kLast, kSize, kWords };
static_assert(sizeof(Registry) == kWords * sizeof(uintptr_t));

using Words = absl::Span<const uintptr_t>;

const Registry* registry = nullptr;

// A sanitizer has no business with the data of others.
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

// Is in the registry while it lives. It must not stay: a global mock may be
// destroyed after the registry, which only an empty one survives.
class Entry {
 public:
  // Such a small number is below the address of any mock.
  explicit Entry(uintptr_t number)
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

const Registry* FindRegistryIn(Words data) {
  struct Candidate {
    const uintptr_t* map;
    uintptr_t size;
    uintptr_t first;
  };
  std::vector<Candidate> candidates;
  for (size_t i = 0; i + kWords <= data.size(); ++i) {
    if (const uintptr_t* map = &data[i]; MayBeAMap(map))
      candidates.push_back({map, Peek(map, kSize), Peek(map, kFirst)});
  }
  const Entry lowest(1);
  for (const auto& [map, size, first] : candidates) {
    if (Peek(map, kSize) != size + 1 || Peek(map, kFirst) == first) continue;
    const auto* found = reinterpret_cast<const Registry*>(map);
    const auto& [first_key, state] = *found->begin();
    if (first_key == lowest.key() && state.line == -1 && state.leakable)
      return found;
  }
  return nullptr;
}

// Puts first the data of the file in which gMock seems to be.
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

// It takes a pointer before GoogleTest 1.18, and a reference since.
template <typename Mutex>
testing::internal::MutexLock Lock(Mutex& mutex) {
  if constexpr (std::is_constructible_v<testing::internal::MutexLock, Mutex*>) {
    return testing::internal::MutexLock(&mutex);
  } else {
    return testing::internal::MutexLock(mutex);
  }
}

std::vector<const void*> MocksThatMustNotLeak() {
  const auto lock = Lock(testing::internal::g_gmock_mutex);
  std::vector<const void*> mocks;
  for (const auto& [mock, state] : *registry) {
    if (!state.leakable) mocks.push_back(mock);
  }
  return mocks;
}

}  // namespace

void FindMockRegistry() {
  const Entry so_that_it_is_not_empty(2);
  std::vector<Words> data;
  dl_iterate_phdr(AddWritableData, &data);
  for (const Words words : data) {
    if (registry == nullptr) registry = FindRegistryIn(words);
  }
  ABSL_CHECK(registry != nullptr)
      << "Lockstep does not know this version of gMock. Use 1.12 to 1.18.";
}

void VerifyLiveMocks() {
  if (!GMOCK_FLAG_GET(catch_leaked_mocks)) return;
  for (const void* mock : MocksThatMustNotLeak())
    testing::Mock::VerifyAndClearExpectations(const_cast<void*>(mock));
}

}  // namespace lockstep::internal
