#pragma once

// Runs the library's kernel bodies on a stream of the stand-in. In whatever links the stand-in,
// the library includes this header itself, so the same source also builds with nvcc.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>

#include <shardstep/cuda/launch.cuh>

#include "cuda/stand_in/stand_in.hpp"

namespace stand_in {

/// Calls `work(k)` for each k below `count`, a power of two, in a new order each time.
template <class Work>
void in_any_order(unsigned count, std::minstd_rand& random, Work work) {
  const auto draw = static_cast<unsigned>(random());
  const unsigned stride = (draw / count) | 1U;  // Odd, so it reaches every k once.
  for (unsigned i = 0; i < count; ++i) {
    work((draw + i * stride) % count);
  }
}

class host_warp {
 public:
  static constexpr unsigned threads = shardstep::detail::threads_per_warp;

  template <class T>
  using per_thread = std::array<T, threads>;

  host_warp(unsigned index, std::minstd_rand& random) : index_(index), random_(&random) {}

  [[nodiscard]] unsigned index() const { return index_; }

  template <class Work>
  void each_thread(Work work) const {
    in_any_order(threads, *random_, work);
  }

  template <unsigned Run>
  static void share_greatest(per_thread<std::uint32_t>& values) {
    for (unsigned first = 0; first < threads; first += Run) {
      const auto run = std::span{values}.subspan(first, Run);
      std::ranges::fill(run, std::ranges::max(run));
    }
  }

 private:
  unsigned index_;
  std::minstd_rand* random_;
};

/// A thread block, whose threads run one after another.
class host_group {
 public:
  host_group(std::size_t index, std::size_t count, std::minstd_rand& random)
      : index_(index), count_(count), random_(&random) {}

  [[nodiscard]] std::size_t index() const { return index_; }
  [[nodiscard]] std::size_t count() const { return count_; }

  template <class Work>
  void each_thread(Work work) const {
    in_any_order(shardstep::detail::threads_per_group, *random_, work);
  }

  template <class Work>
  void each_warp(Work work) const {
    in_any_order(shardstep::detail::threads_per_group / host_warp::threads, *random_,
                 [&](unsigned warp) { work(host_warp(warp, *random_)); });
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): written through the reference
  static void atomic_add(std::uint64_t* target, std::uint64_t value) {
    std::atomic_ref(*target).fetch_add(value, std::memory_order_relaxed);
  }

 private:
  std::size_t index_;
  std::size_t count_;
  std::minstd_rand* random_;
};

template <class Body>
void run_grid(const Body& body, std::size_t groups, const settings& chosen) {
  using shared = typename Body::shared;
  static_assert(sizeof(shared) <= std::size_t{48} * 1024, "too much static shared memory");
  std::minstd_rand random(chosen.seed);
  const std::size_t count = std::min(groups, chosen.most_groups);
  const std::size_t running = std::min(count, chosen.last_groups);
  for (std::size_t i = 0; i < running; ++i) {
    alignas(shared) unsigned char memory[sizeof(shared)];
    std::memset(memory, garbage, sizeof memory);
    const std::size_t index = count - 1 - (i + chosen.seed) % running;
    body(host_group(index, count, random), *reinterpret_cast<shared*>(memory));
  }
}

}  // namespace stand_in

template <class Body>
void shardstep::detail::launch(cudaStream_t stream, std::size_t groups, const Body& body) {
  static_assert(sizeof(Body) <= 4096, "too large for a kernel's parameters");
  const auto grid = [body, groups, chosen = stand_in::settings_for_launch()] {
    stand_in::run_grid(body, groups, chosen);
  };
  check_cuda(groups == 0 || groups > most_groups ? cudaErrorInvalidConfiguration
                                                 : stand_in::launch_kernel(stream, grid),
             "cudaLaunchKernel");
}
