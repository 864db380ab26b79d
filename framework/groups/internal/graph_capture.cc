#include "lockstep/groups/internal/graph_capture.h"

#include <dlfcn.h>

#ifdef LOCKSTEP_TORCH_HAS_CUDA
#include "c10/cuda/CUDAFunctions.h"
#include "c10/cuda/CUDAStream.h"
#endif

namespace lockstep::internal::inline groups {
namespace {

void* CurrentCudaStream() {
#ifdef LOCKSTEP_TORCH_HAS_CUDA
  if (c10::cuda::device_count() > 0)
    return c10::cuda::getCurrentCUDAStream().stream();
#endif
  return nullptr;
}

}  // namespace

// This asks the driver, because LibTorch's own functions for it are either
// missing from 2.10 or need the program to link the CUDA runtime.
bool IsCapturingGraph() {
  // A program that has calls on a GPU has loaded the driver by now.
  static const auto is_capturing = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<int (*)(void*, int*)>(
        driver == nullptr ? nullptr : dlsym(driver, "cuStreamIsCapturing"));
  }();
  int status = 0;
  return is_capturing != nullptr &&
         is_capturing(CurrentCudaStream(), &status) == 0 && status != 0;
}

}  // namespace lockstep::internal::inline groups
