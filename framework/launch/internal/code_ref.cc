#include "lockstep/launch/internal/code_ref.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"

namespace lockstep::internal::inline launch {
namespace {

using Loaded = dl_phdr_info;

std::optional<Loaded> FindLoaded(
    absl::FunctionRef<bool(const Loaded&)> wanted) {
  struct Search {
    absl::FunctionRef<bool(const Loaded&)> wanted;
    std::optional<Loaded> found;
  } search{wanted};
  dl_iterate_phdr(
      [](Loaded* loaded, size_t /*size*/, void* data) {
        auto& own = *static_cast<Search*>(data);
        if (own.wanted(*loaded)) own.found = *loaded;
        return own.found ? 1 : 0;
      },
      &search);
  return search.found;
}

absl::Span<const Elf64_Phdr> SegmentsOf(const Loaded& loaded) {
  return {loaded.dlpi_phdr, loaded.dlpi_phnum};
}

bool Holds(const Loaded& loaded, uintptr_t address) {
  for (const Elf64_Phdr& segment : SegmentsOf(loaded)) {
    if (segment.p_type == PT_LOAD &&
        address - loaded.dlpi_addr - segment.p_vaddr < segment.p_memsz) {
      return true;
    }
  }
  return false;
}

// Identifies a build by the sizes of its segments and by its notes, which hold
// the build id if there is one.
std::string BuildOf(const Loaded& loaded) {
  std::string build;
  for (const Elf64_Phdr& segment : SegmentsOf(loaded)) {
    absl::StrAppend(&build, segment.p_memsz, " ");
    const uintptr_t start = loaded.dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_NOTE && Holds(loaded, start)) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      build.append(reinterpret_cast<const char*>(start), segment.p_memsz);
    }
  }
  return build;
}

}  // namespace

absl::StatusOr<CodeRef> RefTo(AnyFunction function) {
  const auto address = reinterpret_cast<uintptr_t>(function);
  const std::optional<Loaded> loaded =
      FindLoaded([&](const Loaded& each) { return Holds(each, address); });
  if (!loaded) {
    return absl::InvalidArgumentError(
        "a function that is in neither the program nor a shared library cannot "
        "travel to another process");
  }
  return CodeRef{.file = loaded->dlpi_name,
                 .build = BuildOf(*loaded),
                 .offset = address - loaded->dlpi_addr};
}

absl::StatusOr<AnyFunction> Resolve(const CodeRef& ref) {
  void* handle =
      dlopen(ref.file.empty() ? nullptr : ref.file.c_str(), RTLD_LAZY);
  link_map* map = nullptr;
  if (handle == nullptr ||
      dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return absl::NotFoundError(
        absl::StrCat("cannot load the library of a function: ", dlerror()));
  }
  const std::optional<Loaded> loaded = FindLoaded([&](const Loaded& each) {
    return std::strcmp(each.dlpi_name, map->l_name) == 0;
  });
  if (!loaded || BuildOf(*loaded) != ref.build) {
    return absl::FailedPreconditionError(absl::StrCat(
        ref.file, " has changed since the program started. Start it again"));
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<AnyFunction>(loaded->dlpi_addr + ref.offset);
}

}  // namespace lockstep::internal::inline launch
