// gMock keeps its living mocks in a static map that no header names, and that
// a stripped library has no symbol for. So we add an entry to it, and look for
// the map in the program's data that has grown by just that.

#include "lockstep/harness/internal/gtest/live_mocks.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_check.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"

namespace lockstep::internal::inline gtest {
namespace {

using Method = testing::internal::UntypedFunctionMockerBase;

// gMock's MockObjectState.
struct StateMirror {
  const char* file;
  int line;
  std::string suite;
  std::string test;
  bool leakable;
  std::set<Method*> methods;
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

// The parts of `data` that are in memory, as the registry is after a write to
// it. The rest may be huge, or have guard pages.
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

const Registry* FindRegistryIn(Words data) {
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

bool IsGlobal(const void* mock) {
  Dl_info file;
  return dladdr(mock, &file) != 0;
}

// gMock drops the expectations that it has checked. One of them may own its
// mock, which would then be destroyed during the check.
struct ExpectationKeeper : Method {
  static void Keep(const Method& method) {
    static absl::NoDestructor<std::vector<UntypedExpectations>> kept;
    kept->push_back(method.*&ExpectationKeeper::untyped_expectations_);
  }
};

std::vector<const void*> PrepareMocksForCheck() {
  const auto lock = Lock(testing::internal::g_gmock_mutex);
  std::vector<const void*> mocks;
  for (const auto& [mock, state] : *registry) {
    if (state.leakable && !IsGlobal(mock)) continue;
    for (const Method* method : state.methods) ExpectationKeeper::Keep(*method);
    mocks.push_back(mock);
  }
  return mocks;
}

// A spawned rank destroys its global mocks, which report to this object. Made
// before them, it outlives them.
[[gnu::constructor(101)]] void MakeUnitTestFirst() {
  testing::UnitTest::GetInstance();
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
  for (const void* mock : PrepareMocksForCheck())
    testing::Mock::VerifyAndClearExpectations(const_cast<void*>(mock));
}

}  // namespace lockstep::internal::inline gtest
