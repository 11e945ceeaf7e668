#include <cstdio>
#include <cstdlib>

#include "cuda/gpu.hpp"

namespace test {

int most_nccl_threads() { return 1; }

void on_gpu(const std::function<void()>& body) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    std::printf("cuda_device_test: skipped, no usable GPU (%s)\n", cudaGetErrorName(result));
    static_cast<void>(std::fflush(stdout));
    std::_Exit(SHARDSTEP_TEST_SKIP_CODE);
  }
  body();
  require(cudaDeviceSynchronize());
}

void on_gpu_every_way(const std::function<void()>& body) { on_gpu(body); }

}  // namespace test
