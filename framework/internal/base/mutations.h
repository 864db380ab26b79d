// Corrupts valid input at random, for the property tests of parsers and
// decoders.

#ifndef LOCKSTEP_INTERNAL_BASE_MUTATIONS_H_
#define LOCKSTEP_INTERNAL_BASE_MUTATIONS_H_

#include <random>
#include <string>

namespace lockstep::internal::inline base {

// Makes one to four changes. Most results are still close to `bytes`.
inline std::string Mutate(std::string bytes, std::mt19937& random) {
  for (auto changes = 1 + random() % 4; changes > 0; --changes) {
    const size_t at = random() % (bytes.size() + 1);
    const size_t length = 1 + random() % 8;
    switch (random() % 5) {
      case 0:
        bytes.erase(at, length);
        break;
      case 1:
        bytes.insert(at, bytes.substr(random() % (bytes.size() + 1), length));
        break;
      case 2:
        bytes.replace(at, length, length, "\xff\x7f-9 "[random() % 6]);
        break;
      default:
        bytes.replace(at, 1, 1, static_cast<char>(random()));
    }
  }
  return bytes;
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_MUTATIONS_H_
