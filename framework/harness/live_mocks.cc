// Only gMock's leak report knows which mocks live. It is written to std::cout
// by a static destructor, which then flushes and calls _exit(1). So we run the
// static destructors of gMock alone, and step in at the flush.

#include "lockstep/harness/live_mocks.h"

#include <cxxabi.h>
#include <link.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"

namespace lockstep::internal {
namespace {

// A library's static destructors are registered under its __dso_handle: a word
// of its data that holds its own address. Any other such word is harmless, as
// nothing is registered under it.
int FindGmockHandles(dl_phdr_info* object, size_t /*size*/, void* handles) {
  if (!absl::StrContains(object->dlpi_name, "/libgmock.so")) return 0;
  for (const auto& segment :
       absl::MakeSpan(object->dlpi_phdr, object->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* words = reinterpret_cast<void**>(object->dlpi_addr + segment.p_vaddr);
    for (void*& word :
         absl::MakeSpan(words, segment.p_filesz / sizeof(void*))) {
      if (word == static_cast<void*>(&word)) {
        static_cast<std::vector<void*>*>(handles)->push_back(word);
      }
    }
  }
  return 1;
}

class LeakReportReader : public std::stringbuf {
 public:
  explicit LeakReportReader(absl::FunctionRef<void()> end) : end_(end) {}

 protected:
  int sync() override {
    const std::string report = str();
    if (!absl::StrContains(report, "found at program exit")) return 0;
    str("");
    // The destructor holds it. We never return there.
    testing::internal::g_gmock_mutex.AssertHeld();
    testing::internal::g_gmock_mutex.Unlock();
    const std::vector<std::string> parts =
        absl::StrSplit(report, "Its address is @");
    for (const std::string& part : absl::MakeSpan(parts).subspan(1)) {
      void* mock = nullptr;
      std::istringstream(part) >> mock;
      testing::Mock::VerifyAndClearExpectations(mock);
    }
    end_();
    return 0;
  }

 private:
  absl::FunctionRef<void()> end_;
};

}  // namespace

void VerifyLiveMocksAndEnd(absl::FunctionRef<void()> end) {
  std::vector<void*> handles;
  dl_iterate_phdr(FindGmockHandles, &handles);
  LeakReportReader reader(end);
  std::cout.rdbuf(&reader);
  std::cout.width(0);
  for (void* handle : handles) abi::__cxa_finalize(handle);
  end();
  std::abort();
}

}  // namespace lockstep::internal
