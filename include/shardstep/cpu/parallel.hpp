#pragma once

// Runs the parts of a call on several threads, with OpenMP or without.

#include <algorithm>
#include <cstddef>

#include <pthread.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/system/home_process.hpp>

namespace shardstep::detail {

/// Runs a range of parts by giving its upper half to a new thread, which needs no allocation.
struct part_tree {
  function_ref<void(part)> work;
  index_range parts;
  std::size_t count;

  void run() const {  // NOLINT(misc-no-recursion): log2(count) deep
    if (parts.size() == 1) {
      work(part{parts.begin, count});
      return;
    }
    const std::size_t middle = parts.begin + (parts.size() / 2);
    part_tree upper{work, {middle, parts.end}, count};
    const auto start = [](void* tree) -> void* {
      static_cast<part_tree*>(tree)->run();
      return nullptr;
    };
    pthread_t thread{};
    const bool started = pthread_create(&thread, nullptr, start, &upper) == 0;
    part_tree{work, {parts.begin, middle}, count}.run();
    if (started) {
      pthread_join(thread, nullptr);
    } else {
      upper.run();  // No thread could be started. A step must not stop halfway, so run it here.
    }
  }
};

#if defined(_OPENMP)

/// A thread is used only if it gets this many elements. Fewer would not repay waking it.
inline constexpr std::size_t elements_per_thread = std::size_t{1} << 15U;

/// The process that the program started as. It is a template, as is its one user, so that files
/// that start no threads, such as the ones built for one ISA, get no start-up code.
template <class Deferred>
inline const home_process first_process{};

template <class Deferred = void>
void run_parts(std::size_t count, function_ref<void(part)> work) {
  // In a forked child, GCC's OpenMP would wait for ever for the threads that its parent had.
  if (first_process<Deferred>.is_away()) {
    part_tree{work, {0, count}, count}.run();
    return;
  }
  // A loop, because the runtime may grant fewer threads, as it does inside another region.
#pragma omp parallel for schedule(static, 1) num_threads(static_cast<int>(count))
  for (std::size_t index = 0; index < count; ++index) {
    work(part{index, count});
  }
}

#else

/// Without OpenMP a call starts its own threads, which costs more than waking them.
inline constexpr std::size_t elements_per_thread = std::size_t{1} << 18U;

inline void run_parts(std::size_t count, function_ref<void(part)> work) {
  part_tree{work, {0, count}, count}.run();
}

#endif

/// Calls `work(part)`, which must not throw, once on each thread that is worth using for `size`
/// elements. For one device and size the split is always the same, so memory stays with the thread
/// that first touched it.
template <class Isa, class Work>
void in_parallel(const cpu<Isa>& device, std::size_t size, const Work& work) {
  check_threads(device.threads);
  const auto in_default_mode = [&](part share) {
    const default_float_environment mode;
    work(share);
  };
  std::size_t count = size / elements_per_thread;
  if (count > 1) {
    count = std::min(count, static_cast<std::size_t>(device.thread_count()));
  }
  if (count > 1) {
    run_parts(count, in_default_mode);
  } else {
    in_default_mode(part{});
  }
}

}  // namespace shardstep::detail
