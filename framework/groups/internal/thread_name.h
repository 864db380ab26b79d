// Names the calling thread for a while, and so the threads that it starts.

#ifndef LOCKSTEP_GROUPS_INTERNAL_THREAD_NAME_H_
#define LOCKSTEP_GROUPS_INTERNAL_THREAD_NAME_H_

#include <sys/prctl.h>

#include <string>
#include <string_view>

namespace lockstep::internal {

inline std::string CurrentThreadName() {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  return name;
}

class ScopedThreadName {
 public:
  explicit ScopedThreadName(std::string_view name) {
    prctl(PR_SET_NAME, std::string(name).c_str());
  }
  ScopedThreadName(const ScopedThreadName&) = delete;
  ~ScopedThreadName() { prctl(PR_SET_NAME, outer_.c_str()); }

 private:
  const std::string outer_ = CurrentThreadName();
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_GROUPS_INTERNAL_THREAD_NAME_H_
