// Runs the cases of tests/muon on the GPU that the program is linked with.

#include <cstddef>

#include <shardstep/muon/detail/cuda_orthogonalizer.cuh>

#include "cuda/gpu.hpp"
#include "muon/step_on.hpp"

void test::step_muon(muon_run& run) {
  on_gpu([&] {
    const stream queue;
    step_on(shardstep::cuda{queue}, run, [&](void* to, const void* from, std::size_t bytes) {
      copy_now(queue, to, from, bytes);
    });
  });
}
