#include "lockstep/internal/stacks/elf_symbols.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline stacks {
namespace {

// Bytes outside the file read as empty here, and as zeros in EntryAt().
std::string_view Slice(std::string_view bytes, uint64_t offset,
                       uint64_t size = std::string_view::npos) {
  return bytes.substr(std::min<uint64_t>(offset, bytes.size()), size);
}

template <typename Entry>
Entry EntryAt(std::string_view table, uint64_t index) {
  Entry entry = {};
  if (index < table.size() / sizeof(Entry)) {
    std::memcpy(&entry, table.data() + index * sizeof(Entry), sizeof(Entry));
  }
  return entry;
}

std::string_view NameAt(std::string_view names, uint64_t offset) {
  names = Slice(names, offset);
  return names.substr(0, names.find('\0'));
}

void SearchTable(std::string_view table, std::string_view names,
                 const std::set<uint64_t>& addresses, ElfSymbols& found) {
  for (size_t i = 0; i < table.size() / sizeof(Elf64_Sym); ++i) {
    const auto symbol = EntryAt<Elf64_Sym>(table, i);
    if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
    for (auto address = addresses.lower_bound(symbol.st_value);
         address != addresses.end() &&
         *address - symbol.st_value < symbol.st_size;
         ++address) {
      // Prefer the shortest of several names: "read" rather than "__libc_read".
      const std::string_view name = NameAt(names, symbol.st_name);
      std::string& best = found.mangled_names[*address];
      if (best.empty() || name.size() < best.size()) best = name;
    }
  }
}

ElfSymbols SearchFile(std::string_view file,
                      const std::set<uint64_t>& addresses) {
  ElfSymbols found;
  const auto header = EntryAt<Elf64_Ehdr>(file, 0);
  if (!file.starts_with(ELFMAG) || header.e_ident[EI_CLASS] != ELFCLASS64) {
    return found;
  }
  const auto section_at = [&](uint64_t index) {
    return EntryAt<Elf64_Shdr>(Slice(file, header.e_shoff), index);
  };
  const auto contents = [&](const Elf64_Shdr& section) {
    return Slice(file, section.sh_offset, section.sh_size);
  };
  const std::string_view section_names =
      contents(section_at(header.e_shstrndx));
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr section = section_at(i);
    if (NameAt(section_names, section.sh_name) == ".debug_line") {
      found.has_line_table = true;
    }
    if (section.sh_type == SHT_SYMTAB || section.sh_type == SHT_DYNSYM) {
      SearchTable(contents(section), contents(section_at(section.sh_link)),
                  addresses, found);
    }
  }
  return found;
}

}  // namespace

ElfSymbols FindElfSymbols(const std::string& path,
                          const std::set<uint64_t>& addresses) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info;
  if (!file.valid() || fstat(file.get(), &info) != 0) return {};
  const size_t size = info.st_size;
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (memory == MAP_FAILED) return {};
  const absl::Cleanup unmap = [&] { munmap(memory, size); };
  return SearchFile({static_cast<const char*>(memory), size}, addresses);
}

}  // namespace lockstep::internal::inline stacks
