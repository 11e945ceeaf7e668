#pragma once

// CUDA's `device_hooks`: the current GPU, and NVTX's ranges.

#include <cuda_runtime_api.h>

#include <shardstep/cuda/check.cuh>
#include <shardstep/system/device_hooks.hpp>

// Version 3 is only headers, but refuses to follow an older one. Some toolkits come without it.
#if !defined(SHARDSTEP_NO_NVTX) && !defined(NVTX_VERSION) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace shardstep::detail {

inline int select_gpu(int gpu) {
  const int before = current_gpu();
  if (before != gpu) {
    check_cuda(cudaSetDevice(gpu), "cudaSetDevice");
  }
  return before;
}

inline void restore_gpu(int gpu) noexcept {
  check_cuda_release(cudaSetDevice(gpu), "cudaSetDevice");
}

#if defined(NVTX_VERSION) && !defined(SHARDSTEP_NO_NVTX)
// With no profiler attached, each of these only tests a flag or a pointer.
inline void begin_nvtx_range(const char* name) {
  // NVTX would start itself, but through volatile flags, which TSan reports as a race of threads.
  [[maybe_unused]] static const bool started = (nvtxInitialize(nullptr), true);
  nvtxRangePushA(name);
}
inline void end_nvtx_range() { nvtxRangePop(); }

inline constexpr device_hooks cuda_hooks{select_gpu, restore_gpu, begin_nvtx_range, end_nvtx_range};
#else
inline constexpr device_hooks cuda_hooks{select_gpu, restore_gpu};
#endif

}  // namespace shardstep::detail
