#pragma once

// Controls for the link-time stand-ins of the CUDA runtime and NCCL. They follow the documented
// contracts, and where those leave a choice they take the one that is least kind to the caller.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

namespace stand_in {

inline constexpr int gpu_count = 8;

/// New memory holds this byte, which makes a NaN of every floating-point type.
inline constexpr int garbage = 0xff;

/// When queued work runs. Each stream is a thread.
enum class pace : std::uint8_t {
  eager,
  /// After seeded random delays.
  random,
  /// Only once something waits for it or asks about it, so work that nothing waits for is late.
  lazy,
};

/// Where a copy goes.
enum class route : std::uint8_t { to_host, to_device, between_gpus };

struct settings {
  pace timing = pace::random;
  std::uint32_t seed = 1;
  /// What every call returns instead of working, such as `cudaErrorInsufficientDriver`.
  cudaError_t driver_error = cudaSuccess;
  bool reads_pageable_memory = false;
  /// Whether device memory faults while no stream is working, as it always does on a real host.
  /// That takes a lock, and memory that ASan does not watch, so it blinds both sanitizers.
  bool fence_device_memory = false;
  /// Pinning fails beyond this many bytes in all.
  std::size_t pinned_limit = SIZE_MAX;
  /// Larger grids are cut to this size, so that kernels must stride.
  std::size_t most_groups = SIZE_MAX;
  /// Only this many groups, the last of each grid, really run.
  std::size_t last_groups = SIZE_MAX;
  /// A launch blocks the host while its stream has so many unfinished tasks; 0 sets no limit.
  std::size_t queue_depth = 0;
  /// The device memory that NCCL takes for each connection, when it is first used.
  std::size_t connection_bytes = 0;
  bool has_memory_pools = true;
  /// The stream's thread calls it before each copy, and so it can slow one down.
  void (*on_copy)(route, std::size_t bytes) = nullptr;
};

/// Finishes all queued work, then applies `next` and zeroes the tallies.
void reset(const settings& next = {});

struct counters {
  // Tallies of calls, as they are made.
  std::size_t launches = 0;
  std::size_t allocations = 0;
  /// Calls that block the host on a stream, and calls that poll one.
  std::size_t host_waits = 0;
  std::size_t host_polls = 0;
  std::size_t pageable_copies = 0;
  std::size_t bytes_to_device = 0;
  std::size_t bytes_to_host = 0;
  /// Buffers freed under a copy or an NCCL call that was unfinished. Kernels need a sanitizer.
  std::size_t frees_in_flight = 0;
  /// NCCL calls that its documentation forbids.
  std::size_t nccl_misuses = 0;

  // What exists now.
  std::size_t device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t communicators = 0;
};

[[nodiscard]] counters count();

/// Makes one CUDA or NCCL call of this thread fail, after `successes` that do not. Calls that
/// release something are not counted, since destructors cannot throw.
void fail_call_after(std::size_t successes);

/// Makes this thread's next call of one function fail.
void fail_next_call_of(const char* name);

/// The name of the call that was made to fail, or "" if none was reached. Cancels the failure.
[[nodiscard]] std::string take_failed_call();

/// Decides on each `cudaStreamWaitEvent` of this thread whether it is ignored, as if removed; the
/// stream then stops being lazy, and so runs ahead. `waiting` is null for a `cudaEventQuery`.
using wait_filter = std::function<bool(cudaStream_t waiting, cudaStream_t recorded_on)>;
void drop_waits(wait_filter filter);

/// The live streams that this thread created, oldest first.
[[nodiscard]] std::vector<cudaStream_t> streams_of_this_thread();

/// Queues `work` as a kernel.
[[nodiscard]] cudaError_t launch_kernel(cudaStream_t stream, std::function<void()> work);

/// The settings, with a new seed on each call.
[[nodiscard]] settings settings_for_launch();

}  // namespace stand_in
