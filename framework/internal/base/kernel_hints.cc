#include "lockstep/internal/base/kernel_hints.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline base {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// The most heap that is moved. LibTorch needs far less, and a program's own
// data is not worth copying.
constexpr size_t kMostPacked = size_t{128} << 20;

constexpr int kCollapse = 25;  // Older headers lack MADV_COLLAPSE.

// Returns the mappings of this process whose names end in `suffix`.
std::vector<std::span<char>> MappingsOf(std::string_view suffix) {
  std::vector<std::span<char>> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* begin = nullptr;
    void* end = nullptr;
    if (line.ends_with(suffix) &&
        std::sscanf(line.c_str(), "%p-%p", &begin, &end) == 2)
      mappings.emplace_back(static_cast<char*>(begin), static_cast<char*>(end));
  }
  return mappings;
}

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
  for (const std::span<char> heap : MappingsOf(" [heap]"))
    Advise(heap.data(), std::min(heap.size(), kMostPacked), kCollapse);
}

void PackLibTorchCode() {
  const absl::Duration deadline = Uptime() + absl::Milliseconds(200);
  for (const std::span<char> mapping : MappingsOf("/libtorch_cpu.so")) {
    // A range of this size holds one huge page, wherever it begins. The kernel
    // refuses the library's writable parts.
    for (size_t at = 0; at < mapping.size() && Uptime() < deadline;
         at += kHugePage)
      Advise(&mapping[at], std::min(2 * kHugePage - 1, mapping.size() - at),
             kCollapse);
  }
}

}  // namespace lockstep::internal::inline base
