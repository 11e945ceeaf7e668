#pragma once

// Turns CUDA's error codes into the library's exceptions.

#include <cstdio>
#include <string>
#include <string_view>

#include <cuda_runtime_api.h>

#include <shardstep/core/error.hpp>

namespace shardstep::detail {

[[noreturn]] inline void fail_cuda(cudaError_t result, std::string_view call) {
  static_cast<void>(cudaGetLastError());  // So that the caller's own checks do not see it again.
  const std::string what =
      concat(call, " gave ", cudaGetErrorName(result), " (", cudaGetErrorString(result), ")");
  switch (result) {
    case cudaErrorNoDevice:
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      fail<resource_error>("no usable GPU: ", what,
                           "; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use cpu<>");
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      fail<resource_error>(what, "; add this GPU to CMAKE_CUDA_ARCHITECTURES");
    case cudaErrorMemoryAllocation:
      fail<resource_error>(what, "; use a higher ZeRO stage, offload, or more ranks");
    case cudaErrorInvalidResourceHandle:
      fail<device_error>(what, "; the stream may be on another GPU than this thread, so call ",
                         "cudaSetDevice first");
    default:
      fail<device_error>(what);
  }
}

inline void check_cuda(cudaError_t result, std::string_view call) {
  if (result != cudaSuccess) {
    fail_cuda(result, call);
  }
}

/// For destructors, which cannot throw. An error that poisoned the context comes back from the
/// next call, and so is not lost; any other is written to standard error.
inline void check_cuda_release(cudaError_t result, const char* call) noexcept {
  if (result != cudaSuccess && result != cudaErrorCudartUnloading) {
    static_cast<void>(cudaGetLastError());
    static_cast<void>(
        std::fprintf(stderr, "shardstep: %s gave %s\n", call, cudaGetErrorName(result)));
  }
}

inline int current_gpu() {
  int gpu = 0;
  check_cuda(cudaGetDevice(&gpu), "cudaGetDevice");
  return gpu;
}

/// Refuses memory that a kernel cannot reach. Touching it would poison the whole CUDA context.
inline void check_reachable(const void* address) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, address), "cudaPointerGetAttributes");
  const int gpu = current_gpu();
  // With peer access enabled, another GPU's memory has a pointer on this one.
  if (attributes.type == cudaMemoryTypeDevice && attributes.device != gpu &&
      attributes.devicePointer == nullptr) {
    fail("a buffer given to the cuda device is on GPU ", attributes.device,
         ", but the call is on GPU ", gpu, "; call cudaSetDevice(", attributes.device, ") first");
  }
  if (attributes.type != cudaMemoryTypeUnregistered) {
    return;
  }
  int reads_pageable_memory = 0;
  check_cuda(cudaDeviceGetAttribute(&reads_pageable_memory, cudaDevAttrPageableMemoryAccess, gpu),
             "cudaDeviceGetAttribute");
  if (reads_pageable_memory == 0) {
    fail("a buffer given to the cuda device is ordinary host memory, which GPU ", gpu,
         " cannot reach; pass device memory, or use cpu<>");
  }
}

}  // namespace shardstep::detail
