// How Muon's step uses the CUDA runtime and cuBLAS.

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <shardstep/memory/buffer.hpp>
#include <shardstep/muon/detail/cuda_orthogonalizer.cuh>
#include <shardstep/muon/step.hpp>

#include "cuda/on_stand_in.hpp"
#include "muon/run.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/refusal.hpp"

namespace test {
namespace {

namespace ss = shardstep;

/// A 20 x 30 matrix on the GPU, whose scratch was made for another stream.
struct muon_on_gpu {
  static constexpr std::size_t size = 600;

  muon_on_gpu() { copy_now(queue, g.span().data(), gradient.data(), g.bytes()); }

  void step(std::span<float> weights) {
    ss::step(device, ss::muon{}, {.step = 1}, weights, g.span(), m.span(), scratch, {20, 30});
  }

  [[nodiscard]] std::vector<float> read(const ss::buffer<float>& array) const {
    std::vector<float> values(size);
    copy_now(queue, values.data(), array.span().data(), array.bytes());
    return values;
  }

  std::vector<float> gradient = random_floats(1, size);
  stream queue;
  ss::cuda device{queue};
  ss::muon_scratch<ss::cuda> scratch{ss::cuda{}, {{20, 30}}};
  ss::buffer<float> w{device, size};
  ss::buffer<float> g{device, size};
  ss::buffer<float> m{device, size};
};

TEST_CASE("muon only queues work, on the stream of the step's device") {
  muon_run expected{{}, {20, 30}, {}, std::vector<float>(600), random_floats(1, 600)};
  step_muon(expected);
  on_gpu_every_way([&] {
    muon_on_gpu gpu;
    const stand_in::counters before = stand_in::count();
    const auto replay = capture(gpu.queue, [&] { gpu.step(gpu.w.span()); });
    CHECK(stand_in::count().host_waits == before.host_waits);
    CHECK(stand_in::count().allocations == before.allocations);
    replay();
    CHECK(gpu.read(gpu.w) == expected.weights);
  });
}

TEST_CASE("muon refuses weights on the host before it moves the momentum") {
  on_gpu([] {
    muon_on_gpu gpu;
    std::vector<float> on_host(muon_on_gpu::size);
    CHECK_THAT(refusal([&] { gpu.step(on_host); }), contains("ordinary host memory"));
    CHECK(gpu.read(gpu.m) == on_host);
  });
}

TEST_CASE("muon reports each call of CUDA or cuBLAS that fails") {
  on_stand_in({.timing = stand_in::pace::eager}, [] {
    muon_on_gpu gpu;
    std::size_t products = 0;
    for (std::size_t successes = 0;; ++successes) {
      stand_in::fail_call_after(successes);
      const std::string message = refusal<ss::device_error>([&] { gpu.step(gpu.w.span()); });
      const std::string failed = stand_in::take_failed_call();
      gpu.queue.wait();
      if (failed.empty()) {
        break;
      }
      CHECK_THAT(message, contains(failed));
      products += failed == "cublasSgemm" ? 1U : 0U;
    }
    CHECK(products == 18);  // 4 with X, and 14 among the squares.
  });
}

}  // namespace
}  // namespace test
