// Captures and restores the global state on which results depend.
//
//   const lockstep::Snapshot before = lockstep::Snapshot::Capture();
//   RunSomethingThatReseeds();
//   before.Restore();
//
// It holds:
// - the CPU generator with its seed, and those of CUDA if that is initialised;
// - deterministic algorithms and their warn-only flag;
// - whether cuDNN is enabled, benchmarks and is deterministic;
// - the default dtype, and the precision of float32 products and convolutions;
// - the calling thread's grad mode;
// - what RegisterState() was given.
//
// Both calls act on the calling process alone, and do not communicate. A launch
// sends a snapshot to workers that are not forks of their parent.

#ifndef LOCKSTEP_LAUNCH_SNAPSHOT_H_
#define LOCKSTEP_LAUNCH_SNAPSHOT_H_

#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/launch/internal/codec.h"
#include "lockstep/launch/portable.h"

namespace lockstep {

class Snapshot {
 public:
  // Does not initialise CUDA.
  static Snapshot Capture();

  // May be called any number of times.
  void Restore() const;

 private:
  friend struct internal::Codec<Snapshot>;

  explicit Snapshot(internal::Encoded state) : state_(std::move(state)) {}

  internal::Encoded state_;
};

namespace internal::inline launch {

struct RegisteredState {
  AnyFunction capture;
  AnyFunction restore;
  // These cast `capture` and `restore` back to their real types, and call them.
  void (*write)(Writer& writer, AnyFunction capture);
  void (*read)(Reader& reader, AnyFunction restore);
};

void Register(const std::string& name, const RegisteredState& state);

template <typename Captured, typename Restored>
void Register(const std::string& name, Captured (*capture)(),
              void (*restore)(Restored)) {
  using State = std::decay_t<Restored>;
  Register(
      name,
      {.capture = reinterpret_cast<AnyFunction>(capture),
       .restore = reinterpret_cast<AnyFunction>(restore),
       .write =
           [](Writer& writer, AnyFunction own) {
             Write<State>(writer, reinterpret_cast<Captured (*)()>(own)());
           },
       .read =
           [](Reader& reader, AnyFunction own) {
             reinterpret_cast<void (*)(Restored)>(own)(Read<State>(reader));
           }});
}

template <>
struct Codec<Snapshot> {
  static void Write(Writer& writer, const Snapshot& snapshot);
  // Also registers, in this process, the states that the sender had registered.
  static Snapshot Read(Reader& reader);
};

}  // namespace internal::inline launch

// Adds state of your own to later snapshots, in place of any under that name.
// Both are plain functions or lambdas without captures, and the state is of a
// type that travels: see launcher.h. Each of its tensors is copied to the CPU.
// Workers need not register it themselves. States are restored in the order of
// their names.
//
//   lockstep::RegisterState("verbosity", [] { return verbosity; },
//                           [](int value) { verbosity = value; });
template <typename Capture, typename Restore>
void RegisterState(const std::string& name, Capture capture, Restore restore) {
  if constexpr (internal::RequirePlainFunction<Capture>() &&
                internal::RequirePlainFunction<Restore>()) {
    internal::Register(name, +capture, +restore);
  }
}

void UnregisterState(const std::string& name);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_SNAPSHOT_H_
