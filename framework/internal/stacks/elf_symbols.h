// Function names from an ELF file's symbol table.
//
// General symbolizers first index the table, which takes half a second for
// LibTorch's 440,000 symbols. One pass for a few addresses takes a hundredth
// of that.

#ifndef LOCKSTEP_INTERNAL_STACKS_ELF_SYMBOLS_H_
#define LOCKSTEP_INTERNAL_STACKS_ELF_SYMBOLS_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>

namespace lockstep::internal::inline stacks {

struct ElfSymbols {
  // Keyed by the requested address.
  std::map<uint64_t, std::string> mangled_names;
  bool has_line_table = false;
};

// Returns an empty result for a file that is missing, damaged or not 64-bit
// ELF.
ElfSymbols FindElfSymbols(const std::string& path,
                          const std::set<uint64_t>& addresses);

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_ELF_SYMBOLS_H_
