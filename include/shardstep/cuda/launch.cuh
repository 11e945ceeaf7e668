#pragma once

// Kernels are written as bodies, `body(group, shared)`, that name no CUDA built-in. A body's code
// between two `group.each_thread(...)` calls must be the same for all threads, and likewise within
// a warp. That lets the tests run every kernel, index arithmetic included, on a machine with no
// GPU.

#include <cstddef>
#include <cstdint>

#include <cuda_runtime_api.h>

#include <shardstep/core/attributes.hpp>
#include <shardstep/cuda/check.cuh>

namespace shardstep::detail {

inline constexpr unsigned threads_per_group = 256;
inline constexpr unsigned threads_per_warp = 32;

/// The most thread blocks in a grid. Bodies stride over whatever work is left.
inline constexpr std::size_t most_groups = 0x7fff'ffff;

#if defined(__CUDACC__)

/// The threads of one warp. All of them must make each call.
struct thread_warp {
  /// A value for each thread, which stays in its registers from one `each_thread` to the next.
  template <class T>
  struct per_thread {
    T mine;

    SHARDSTEP_INLINE T& operator[](unsigned /*thread*/) { return mine; }
  };

  /// Its place in its thread block.
  [[nodiscard]] __device__ unsigned index() const { return threadIdx.x / threads_per_warp; }

  /// Runs `work(thread)` on every thread, counting from 0 in the warp.
  template <class Work>
  __device__ __forceinline__ void each_thread(Work work) const {
    work(threadIdx.x % threads_per_warp);
  }

  /// Gives each thread the greatest value in its run of `Run` threads, which is a power of two.
  template <unsigned Run>
  __device__ __forceinline__ void share_greatest(per_thread<std::uint32_t>& values) const {
    for (unsigned distance = 1; distance < Run; distance *= 2) {
      values.mine = ::max(values.mine, __shfl_xor_sync(~0U, values.mine, distance));
    }
  }
};

/// A thread block.
struct thread_group {
  [[nodiscard]] __device__ std::size_t index() const { return blockIdx.x; }
  [[nodiscard]] __device__ std::size_t count() const { return gridDim.x; }

  /// Runs `work(thread)` on every thread, and waits for all of them.
  template <class Work>
  __device__ __forceinline__ void each_thread(Work work) const {
    work(threadIdx.x);
    __syncthreads();
  }

  /// Runs `work(warp)` on every warp, and waits for all of them.
  template <class Work>
  __device__ __forceinline__ void each_warp(Work work) const {
    work(thread_warp{});
    __syncthreads();
  }

  __device__ void atomic_add(std::uint64_t* target, std::uint64_t value) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(target), value);
  }
};

/// Asking for only two groups on each multiprocessor leaves 128 registers, so that nothing spills.
template <class Body>
__global__ void __launch_bounds__(threads_per_group, 2)
    run_body(const __grid_constant__ Body body) {
  // As bytes, because a __shared__ variable may not have member initialisers.
  using shared = typename Body::shared;
  __shared__ alignas(shared) unsigned char memory[sizeof(shared)];
  body(thread_group{}, *reinterpret_cast<shared*>(memory));
}

template <class Body>
void launch(cudaStream_t stream, std::size_t groups, const Body& body) {
  void* arguments[] = {const_cast<Body*>(&body)};
  check_cuda(cudaLaunchKernel(run_body<Body>, dim3(static_cast<unsigned>(groups)),
                              dim3(threads_per_group), arguments, 0, stream),
             "cudaLaunchKernel");
}

#elif defined(SHARDSTEP_DETAIL_HOST_LAUNCH)

template <class Body>
void launch(cudaStream_t stream, std::size_t groups, const Body& body);

#else
#error "shardstep: the cuda device needs nvcc; include its headers from a .cu file"
#endif

/// Launches enough groups for `tiles` tiles, up to `limit`, and nothing if there are none.
template <class Body>
void launch_tiles(cudaStream_t stream, std::size_t tiles, const Body& body,
                  std::size_t limit = most_groups) {
  if (tiles > 0) {
    launch(stream, tiles < limit ? tiles : limit, body);
  }
}

}  // namespace shardstep::detail

// The tests name a header that runs bodies on the host.
#if defined(SHARDSTEP_DETAIL_HOST_LAUNCH)
#include SHARDSTEP_DETAIL_HOST_LAUNCH
#endif
