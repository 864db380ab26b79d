#include "lockstep/launch/snapshot.h"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Context.h"
#include "absl/base/no_destructor.h"
#include "c10/core/DefaultDtype.h"
#include "c10/core/GradMode.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/runif/internal/gpu_probe.h"

namespace lockstep {
namespace internal::inline launch {
namespace {

using Registry = std::map<std::string, RegisteredState>;
using PrecisionKey = std::pair<at::Float32Backend, at::Float32Op>;

struct RegistryLock : std::mutex {};

void WithRegistry(absl::FunctionRef<void(Registry&)> action) {
  static absl::NoDestructor<Registry> registry;
  const std::scoped_lock<std::mutex> lock(ProcessLocal<RegistryLock>());
  action(*registry);
}

// LibTorch has an older and a newer API for float32 precision. The getters of
// the older one throw once both have been used.
struct Precisions {
  std::optional<at::Float32MatmulPrecision> matmul;
  std::optional<bool> cudnn_tf32;
  // In the map's order, each key comes after those from which it inherits.
  std::map<PrecisionKey, at::Float32Precision> newer;
};

struct LibTorchState {
  std::vector<at::Tensor> generators;  // The CPU's, then each GPU's.
  bool deterministic;
  bool warn_only;
  bool cudnn_enabled;
  bool cudnn_benchmark;
  bool cudnn_deterministic;
  at::ScalarType default_dtype;
  Precisions precisions;
  bool grad_mode;
};

template <typename Getter>
auto IfConsistent(Getter getter) -> std::optional<decltype(getter())> {
  try {
    return getter();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

Precisions CapturePrecisions(const at::Context& context) {
  using enum at::Float32Backend;
  using enum at::Float32Op;
  Precisions precisions{
      .matmul = IfConsistent([&] { return context.float32MatmulPrecision(); }),
      .cudnn_tf32 = IfConsistent([&] { return context.allowTF32CuDNN(); }),
      .newer = {{{GENERIC, ALL}, context.float32Precision(GENERIC, ALL)}}};
  for (const at::Float32Backend backend : {CUDA, MKLDNN}) {
    for (const at::Float32Op op : {ALL, CONV, RNN, MATMUL}) {
      precisions.newer[{backend, op}] = context.float32Precision(backend, op);
    }
  }
  return precisions;
}

// Sets only the values that differ, because a value that has been set no longer
// inherits from its parent.
void RestorePrecisions(at::Context& context, const Precisions& wanted) {
  // In the order of the enumerators.
  constexpr const char* kNames[] = {"highest", "high", "medium"};
  const Precisions now = CapturePrecisions(context);
  if (wanted.matmul && wanted.matmul != now.matmul) {
    context.setFloat32MatmulPrecision(kNames[static_cast<int>(*wanted.matmul)]);
  }
  if (wanted.cudnn_tf32 && wanted.cudnn_tf32 != now.cudnn_tf32) {
    context.setAllowTF32CuDNN(*wanted.cudnn_tf32);
  }
  for (const auto& [key, precision] : wanted.newer) {
    if (context.float32Precision(key.first, key.second) != precision) {
      context.setFloat32Precision(key.first, key.second, precision);
    }
  }
}

at::Generator GeneratorAt(size_t index) {
  if (index == 0) return at::detail::getDefaultCPUGenerator();
  return at::globalContext().defaultGenerator(
      {at::kCUDA, static_cast<c10::DeviceIndex>(index - 1)});
}

// Counting the GPUs would initialise CUDA, so this does it only if CUDA is in
// use.
size_t GpusInUse() { return CudaIsInitialised() ? at::getNumGPUs() : 0; }

LibTorchState CaptureLibTorch() {
  const at::Context& context = at::globalContext();
  LibTorchState state{.deterministic = context.deterministicAlgorithms(),
                      .warn_only = context.deterministicAlgorithmsWarnOnly(),
                      .cudnn_enabled = context.userEnabledCuDNN(),
                      .cudnn_benchmark = context.benchmarkCuDNN(),
                      .cudnn_deterministic = context.deterministicCuDNN(),
                      .default_dtype = c10::get_default_dtype_as_scalartype(),
                      .precisions = CapturePrecisions(context),
                      .grad_mode = c10::GradMode::is_enabled()};
  for (size_t i = 0, gpus = GpusInUse(); i <= gpus; ++i) {
    at::Generator generator = GeneratorAt(i);
    const std::scoped_lock lock(generator.mutex());
    state.generators.push_back(generator.get_state());
  }
  return state;
}

void RestoreLibTorch(const LibTorchState& state) {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(state.deterministic, state.warn_only);
  context.setUserEnabledCuDNN(state.cudnn_enabled);
  context.setBenchmarkCuDNN(state.cudnn_benchmark);
  context.setDeterministicCuDNN(state.cudnn_deterministic);
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(state.default_dtype));
  RestorePrecisions(context, state.precisions);
  c10::GradMode::set_enabled(state.grad_mode);
  for (size_t i = 0; i < state.generators.size(); ++i) {
    if (i > 0 && i > at::getNumGPUs()) break;
    at::Generator generator = GeneratorAt(i);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state.generators[i]);
  }
}

}  // namespace

void Register(const std::string& name, const RegisteredState& state) {
  WithRegistry([&](Registry& registry) { registry[name] = state; });
}

void Codec<Snapshot>::Write(Writer& writer, const Snapshot& snapshot) {
  internal::Write(writer, snapshot.state_);
}

Snapshot Codec<Snapshot>::Read(Reader& reader) {
  Snapshot snapshot(internal::Read<Encoded>(reader));
  for (const auto& [name, state] : Decode<Registry>(snapshot.state_))
    Register(name, state);
  return snapshot;
}

}  // namespace internal::inline launch

Snapshot Snapshot::Capture() {
  internal::Registry registry;
  internal::WithRegistry(
      [&](const internal::Registry& own) { registry = own; });
  internal::Writer writer;
  Write(writer, registry);
  for (const auto& [name, state] : registry) state.write(writer, state.capture);
  Write(writer, internal::CaptureLibTorch());
  return Snapshot(DeepCopy(std::move(writer).Finish()));
}

void Snapshot::Restore() const {
  const internal::Encoded copy = DeepCopy(state_);
  internal::Reader reader(copy);
  for (const auto& [name, state] : internal::Read<internal::Registry>(reader)) {
    state.read(reader, state.restore);
  }
  // LibTorch's state comes last, because restoring the others may draw random
  // numbers.
  internal::RestoreLibTorch(internal::Read<internal::LibTorchState>(reader));
}

void UnregisterState(const std::string& name) {
  internal::WithRegistry(
      [&](internal::Registry& registry) { registry.erase(name); });
}

}  // namespace lockstep
