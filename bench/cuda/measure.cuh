#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <span>

#include <shardstep/cuda.cuh>

namespace bench {

namespace ss = shardstep;
using ss::detail::check_cuda;

inline void wait_for_gpu() { check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

/// Seconds for one `work()`: the median of several rounds of `calls` in a row, each from an idle
/// GPU to an idle GPU, after one round to warm up.
template <class Work>
double seconds_for(int calls, Work work) {
  std::array<double, 10> rounds{};
  for (double& seconds : rounds) {
    wait_for_gpu();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) {
      work();
    }
    wait_for_gpu();
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const std::span warm = std::span{rounds}.subspan(1);
  std::sort(warm.begin(), warm.end());
  return warm[warm.size() / 2] / calls;
}

/// This byte, repeated, is about 0.0115 as a float or a bf16. Zeros would take the slow paths of
/// the GPU's division and square root.
inline constexpr int typical_byte = 0x3c;

template <class T>
void fill(const ss::cuda& gpu, std::span<T> values) {
  check_cuda(cudaMemsetAsync(values.data(), typical_byte, values.size_bytes(), gpu.stream),
             "cudaMemsetAsync");
}

template <class T>
ss::buffer<T> filled(const ss::cuda& gpu, std::size_t size) {
  ss::buffer<T> values(gpu, size);
  fill(gpu, values.span());
  return values;
}

}  // namespace bench
