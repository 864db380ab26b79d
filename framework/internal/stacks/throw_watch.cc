#include "lockstep/internal/stacks/throw_watch.h"

#include "absl/base/no_destructor.h"

namespace lockstep::internal::inline stacks {

class WatchedTypeInfo : public std::type_info {
 public:
  WatchedTypeInfo() : std::type_info("N8lockstep8internal6stacks7WatchedE") {}

  bool __do_catch(const std::type_info* type, void** object,
                  unsigned /*outer*/) const override {
    (*throw_watcher)(*type, *object);
    return false;
  }
};

absl::NoDestructor<WatchedTypeInfo> watched_type_info asm(
    "_ZTIN8lockstep8internal6stacks7WatchedE");

}  // namespace lockstep::internal::inline stacks
