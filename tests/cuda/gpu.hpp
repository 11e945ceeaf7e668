#pragma once

// What the comparisons need of a GPU, real or not. Nothing here needs nvcc.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>

#include "support/tensor.hpp"

namespace test {

/// Throws unless `result` is success.
void require(cudaError_t result);

/// Runs `body` on the GPU that the program is linked with. The stand-in delays its streams at
/// random, and afterwards checks that nothing leaked or was freed in flight.
void on_gpu(const std::function<void()>& body);

/// The same, under each of the stand-in's ways of being awkward.
void on_gpu_every_way(const std::function<void()>& body);

/// How many of NCCL's ranks may be threads of this process. On real GPUs, one thread's allocation
/// can block another's launch while a kernel of NCCL's spins, and so hang both.
int most_nccl_threads();

/// A stream that does not take turns with the default one. Its destructor waits for it.
class stream {
 public:
  stream();
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream();

  operator cudaStream_t() const { return handle_; }  // NOLINT(google-explicit-constructor)
  void wait() const;

 private:
  cudaStream_t handle_ = nullptr;
};

/// Uninitialised device memory. Work on it must be over before it goes.
using device_bytes = std::shared_ptr<std::byte>;
device_bytes allocate_on_device(std::size_t bytes);

/// Copies between any kinds of memory, and waits.
void copy_now(cudaStream_t queue, void* to, const void* from, std::size_t bytes);

/// A copy of a buffer in device memory, as misaligned as the original and with its guards. One on a
/// 64-byte boundary has no guards, so that a sanitizer sees stray reads too.
class mirror {
 public:
  mirror(cudaStream_t queue, buffer& host);

  void upload() const;
  void download() const;

  [[nodiscard]] format type() const { return host_->type(); }

  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(memory_.get() + before_), host_->size()};
  }

 private:
  [[nodiscard]] std::byte* host_start() const;

  cudaStream_t queue_;
  buffer* host_;
  std::size_t before_;
  std::size_t bytes_;
  device_bytes memory_;
};

/// A copy of a tensor in device memory.
struct gpu_tensor {
  gpu_tensor(cudaStream_t queue, tensor& host);

  void download() const;

  mirror weights;
  mirror working;
  mirror gradient;
  mirror m;
  mirror v;
  shardstep::tensor_factors factors;
};

std::vector<gpu_tensor> upload(cudaStream_t queue, std::span<tensor> tensors);

/// Captures what `record` queues, and returns a function that replays it.
std::function<void()> capture(cudaStream_t queue, const std::function<void()>& record);

}  // namespace test
