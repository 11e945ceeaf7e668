#pragma once

// The C API's GPU device, for the jobs of tests/c.

#include <cmath>
#include <cstddef>
#include <functional>
#include <vector>

#include "c/job.hpp"
#include "cuda/gpu.hpp"
#include "support/catch.hpp"

namespace test::c {

/// The current GPU, with a stream of its own.
class gpu {
 public:
  gpu() {
    shardstep_device* made = nullptr;
    ok(shardstep_device_create_cuda(queue_, &made));
    device_.reset(made);
  }

  [[nodiscard]] const shardstep_device* get() const { return device_.get(); }

  void copy(void* to, const void* from, std::size_t bytes) const {
    copy_now(queue_, to, from, bytes);
  }

  [[nodiscard]] record train(job run, shardstep_ranks* ranks) const {
    run.options.device = get();
    return trainer(run, ranks, {allocate_on_device, std::bind_front(&gpu::copy, this)}).finish();
  }

 private:
  stream queue_;
  handle<shardstep_device> device_{nullptr, shardstep_device_destroy};
};

inline record run_on_one_gpu(const job& run, int ranks) {
  return same_on_threads(ranks, [&](shardstep_ranks* mine) { return gpu().train(run, mine); });
}

/// Checks that `work` changes so many floats, and in the same way on the CPU and the GPU.
inline void check_same_on_gpu(std::size_t size,
                              const std::function<void(const shardstep_device*, float*)>& work) {
  std::vector<float> first(size);
  for (std::size_t i = 0; i < size; ++i) {
    first[i] = std::abs(first_weight(0, i));
  }
  std::vector<float> expected = first;
  work(shardstep_cpu(), expected.data());

  const gpu device;
  const device_bytes memory = allocate_on_device(size * sizeof(float));
  device.copy(memory.get(), first.data(), size * sizeof(float));
  work(device.get(), reinterpret_cast<float*>(memory.get()));
  std::vector<float> found(size);
  device.copy(found.data(), memory.get(), size * sizeof(float));
  CHECK((found != first));
  CHECK((found == expected));
}

}  // namespace test::c
