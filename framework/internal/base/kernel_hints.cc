#include "lockstep/internal/base/kernel_hints.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <string>

namespace lockstep::internal::inline base {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// The most heap that is moved. LibTorch needs far less, and a program's own
// data is not worth copying.
constexpr size_t kMostPacked = size_t{128} << 20;

// Gives the advice for the huge pages that lie completely within the range.
void Advise(void* data, size_t bytes, int advice) {
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes - bytes % kHugePage, advice);
}

}  // namespace

void PreferBatchScheduling() {
  const sched_param none = {};
  if (sched_getscheduler(0) == SCHED_OTHER)
    sched_setscheduler(0, SCHED_BATCH, &none);
}

void PreferHugePages(void* data, size_t bytes) {
  Advise(data, bytes, MADV_HUGEPAGE);
}

void PackHeapForForks() {
  constexpr int kCollapse = 25;  // Older headers lack MADV_COLLAPSE.
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* begin = nullptr;
    void* end = nullptr;
    if (!line.ends_with(" [heap]") ||
        std::sscanf(line.c_str(), "%p-%p", &begin, &end) != 2)
      continue;
    const size_t bytes = static_cast<char*>(end) - static_cast<char*>(begin);
    Advise(begin, std::min(bytes, kMostPacked), kCollapse);
  }
}

}  // namespace lockstep::internal::inline base
