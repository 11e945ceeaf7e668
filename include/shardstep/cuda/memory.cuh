#pragma once

// Memory resources for device and pinned memory, and copies between them.

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <set>

#include <cuda_runtime_api.h>

#include <shardstep/cuda/check.cuh>
#include <shardstep/cuda/device.cuh>

namespace shardstep {
namespace detail {

/// Device memory, or pinned host memory, of exactly the size asked for.
template <bool Pinned>
class cuda_resource final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {  // CUDA gives 256.
    void* memory = nullptr;
    const cudaError_t result =
        Pinned ? cudaHostAlloc(&memory, bytes, cudaHostAllocDefault) : cudaMalloc(&memory, bytes);
    if (result != cudaSuccess) {
      fail_cuda(result, concat(Pinned ? "cudaHostAlloc" : "cudaMalloc", " of ", bytes, " bytes"));
    }
    return memory;
  }

  void do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    check_cuda_release(Pinned ? cudaFreeHost(memory) : cudaFree(memory),
                       Pinned ? "cudaFreeHost" : "cudaFree");
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

inline cuda_resource<false> device_memory;
inline cuda_resource<true> pinned_memory;

/// Pinned memory, or pageable where the driver has no more. Copies are then slower, so it warns.
class pinned_or_pageable_resource final : public std::pmr::memory_resource {
 public:
  [[nodiscard]] bool is_all_pinned() {
    const std::scoped_lock lock(mutex_);
    return pageable_.empty();
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    void* memory = nullptr;
    const cudaError_t result = cudaHostAlloc(&memory, bytes, cudaHostAllocDefault);
    if (result == cudaSuccess) {
      return memory;
    }
    if (result != cudaErrorMemoryAllocation) {
      fail_cuda(result, concat("cudaHostAlloc of ", bytes, " bytes"));
    }
    static_cast<void>(cudaGetLastError());
    memory = std::pmr::new_delete_resource()->allocate(bytes, alignment);
    const std::scoped_lock lock(mutex_);
    if (pageable_.empty()) {
      print_line(concat("shardstep: warning: cannot pin ", bytes, " more bytes, so offload uses ",
                        "pageable memory, whose copies are slower and overlap less"));
    }
    pageable_.insert(memory);
    return memory;
  }

  void do_deallocate(void* memory, std::size_t bytes, std::size_t alignment) override {
    const std::scoped_lock lock(mutex_);
    if (pageable_.erase(memory) != 0) {
      std::pmr::new_delete_resource()->deallocate(memory, bytes, alignment);
    } else {
      pinned_memory.deallocate(memory, bytes, alignment);
    }
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::mutex mutex_;
  std::set<void*> pageable_;
};

inline pinned_or_pageable_resource& pinned_if_possible() {
  static pinned_or_pageable_resource resource;
  return resource;
}

/// Queues a copy between any two kinds of memory.
template <class T>
void copy_async(cudaStream_t stream, const T* from, T* to, std::size_t count) {
  if (count > 0 && from != to) {
    check_cuda(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream),
               "cudaMemcpyAsync");
  }
}

/// Copies, and waits for the stream.
template <class T>
void copy_now(cudaStream_t stream, const T* from, T* to, std::size_t count) {
  copy_async(stream, from, to, count);
  check_cuda(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

/// Device memory for the work that is queued on `stream` while the result lives. It is from the
/// stream's pool, unless the GPU has no pools, as some virtual ones do not.
template <class T>
auto scratch_array(cudaStream_t stream, std::size_t count) {
  void* scratch = nullptr;
  const cudaError_t pooled = cudaMallocAsync(&scratch, count * sizeof(T), stream);
  if (pooled == cudaErrorNotSupported) {
    static_cast<void>(cudaGetLastError());
    check_cuda(cudaMalloc(&scratch, count * sizeof(T)), "cudaMalloc");
  } else {
    check_cuda(pooled, "cudaMallocAsync");
  }
  const auto release = [=](T* memory) {
    if (pooled == cudaSuccess) {
      check_cuda_release(cudaFreeAsync(memory, stream), "cudaFreeAsync");
    } else {
      // cudaFree does not promise to wait for the work that uses the memory.
      check_cuda_release(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
      check_cuda_release(cudaFree(memory), "cudaFree");
    }
  };
  return std::unique_ptr<T, decltype(release)>(static_cast<T*>(scratch), release);
}

}  // namespace detail

[[nodiscard]] inline std::pmr::memory_resource* default_memory(const cuda& /*device*/) {
  return &detail::device_memory;
}

}  // namespace shardstep
