#pragma once

// The GPU device, `cuda`.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <shardstep/core/element.hpp>
#include <shardstep/core/half.hpp>

namespace shardstep {

/// The calling thread's current GPU as a device. Work is queued on `stream`, which is borrowed.
struct cuda {
  cudaStream_t stream = nullptr;

  /// Returns this device unchanged: unlike CPU threads, a GPU is not divided among its ranks.
  [[nodiscard]] cuda shared_by(int /*ranks*/) const { return *this; }
};

template <>
struct stored_as<__half> {
  using type = fp16;
};
template <>
struct stored_as<__nv_bfloat16> {
  using type = bf16;
};

}  // namespace shardstep
