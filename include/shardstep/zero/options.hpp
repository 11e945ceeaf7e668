#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>
#include <utility>

#include <shardstep/core/error.hpp>
#include <shardstep/training/loss_scaler.hpp>
#include <shardstep/zero/memory_plan.hpp>
#include <shardstep/zero/placement.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep {

/// Where something is kept. For the CPU device the first two are the same memory.
enum class tier : std::uint8_t { device, host, disk };

/// ZeRO-Offload and ZeRO-Infinity: what a rank keeps in pinned host memory or in files. It changes
/// no result, except that offloaded weights are never resident; see `bucket_options`.
struct offload_options {
  /// Optimizer states and any master weights or remainders, which the CPU then updates. From
  /// stage 1.
  tier states = tier::device;
  /// This rank's slices of the weights: at stage 3, and no further away than the states.
  tier weights = tier::device;
  /// Its slices of the gradients: on the device, or at stage 3 on disk with the weights.
  tier gradients = tier::device;
  /// For `tier::disk`. It is made if need be, and jobs may share it.
  std::string folder{};
  /// The most elements that are updated at a time, from host memory and from files.
  std::size_t chunk_size = std::size_t{1} << 22U;
  std::size_t file_chunk_size = std::size_t{1} << 20U;
  /// CPU threads for a GPU rank's update; 0 takes this rank's share.
  int threads = 0;
  /// Whether to use these where they work. The optimizer's `file_io()` says if they did.
  bool io_uring = true;
  bool direct_io = true;

  /// All that can go to `where` at this stage.
  [[nodiscard]] static offload_options to(tier where, zero_stage stage,
                                          std::string in_folder = {}) {
    const tier shards = stage.shards_weights() ? where : tier::device;
    return {where, shards, shards == tier::disk ? shards : tier::device, std::move(in_folder)};
  }
};

/// What an optimizer must fit in, beside the limits of the machine.
struct memory_budget {
  /// Bytes for all ranks on a host together, and for all ranks on a GPU.
  std::optional<std::size_t> host{};
  std::optional<std::size_t> gpu{};
  /// Bytes that each rank leaves free under every limit, for activations and the like.
  std::size_t host_reserve = 0;
  std::size_t gpu_reserve = 0;
  /// False overrides the machine's limits, such as to count on swap. The two above still hold.
  bool check_machine = true;
};

/// Settings of a `sharded_optimizer`; a container on its own reads those that concern it. Limits
/// hold at every stage, so that a loop which runs at stage 0 also runs at stage 3.
struct zero_options {
  /// Gradients are clipped to this global norm; 0 turns clipping off.
  double max_grad_norm = 0.0;
  /// How often a unit may be reduced before a step. Above 1, gradients add up in fp32.
  int max_micro_batches = 1;
  /// Unset: dynamic for fp16 gradients, and no scaling for others.
  std::optional<loss_scaling> loss_scale{};
  /// The `step_context::seed` of every step. A checkpoint restores it.
  std::uint64_t rounding_seed = 0;
  /// How many units may be gathered at once, and how many may have their gradients open. Two
  /// leaves room for a tied embedding beside the current unit.
  int max_gathered_units = 2;
  int max_open_gradients = 2;
  /// Bounds the buffer in which other ranks' gradients arrive. It never changes a result.
  std::size_t reduce_buffer_bytes = std::size_t{4} << 20U;
  /// Whether transfers run beside the caller's work and the update. It never changes a result.
  bool overlap = true;
  /// Room for units that are gathered before they are asked for. Unset: one of the largest.
  std::optional<std::size_t> prefetch_bytes{};
  bucket_options buckets{};
  offload_options offload{};
  memory_budget budget{};
  /// Borrowed, for all that is kept in the device's memory; null takes the device's own.
  std::pmr::memory_resource* memory = nullptr;
};

namespace detail {

inline void check_offload(const offload_options& offload, zero_stage stage) {
  if (offload.states != tier::device && !stage.shards_states()) {
    fail("offloading states needs ZeRO stage 1 or higher, not stage ", stage.number());
  }
  if (offload.weights != tier::device && !stage.shards_weights()) {
    fail("offloading weights needs ZeRO stage 3, not stage ", stage.number());
  }
  if (offload.weights > offload.states) {
    fail("weights can be offloaded only with the states; set offload.states to tier::",
         offload.weights == tier::host ? "host" : "disk", " too");
  }
  if (offload.gradients != tier::device &&
      (offload.gradients != tier::disk || offload.weights != tier::disk)) {
    fail("gradients can be offloaded only to disk, with the weights; set both to tier::disk");
  }
  if (offload.chunk_size == 0 || offload.file_chunk_size == 0) {
    fail("offload.", offload.chunk_size == 0 ? "" : "file_", "chunk_size is 0; give at least 1");
  }
}

inline const zero_options& checked_offload(const zero_options& options, zero_stage stage) {
  check_offload(options.offload, stage);
  if (options.offload.states == tier::disk && options.offload.folder.empty()) {
    fail("offloading to disk needs a folder; set offload.folder");
  }
  return options;  // NOLINT(bugprone-return-const-ref-from-parameter): used within the call
}

/// Ranks must agree on this, because it changes when they check on each other.
inline std::string describe_files(const offload_options& offload) {
  const auto line = [](const char* what, tier where) {
    return concat(what, where == tier::disk ? " on disk\n" : " in memory\n");
  };
  return line("states", offload.states) + line("weights", offload.weights) +
         line("gradients", offload.gradients);
}

/// Whether `where` is other memory than the device's.
constexpr bool is_offloaded(tier where, bool on_gpu) {
  return where == tier::disk || (where == tier::host && on_gpu);
}

/// Offloaded weights are never resident: the point is to keep them off the device.
inline bucket_options buckets_for(const zero_options& options, bool on_gpu) {
  bucket_options buckets = options.buckets;
  if (is_offloaded(options.offload.weights, on_gpu)) {
    buckets.largest_resident_unit = 0;
  }
  return buckets;
}

inline memory_use& part_of(memory_plan& plan, tier where, bool on_gpu) {
  if (where == tier::disk || !on_gpu) {
    return where == tier::disk ? plan.disk : plan.host;
  }
  return where == tier::device ? plan.device : plan.pinned;
}

/// A plan that has only these buffers.
inline memory_plan buffers_in(tier where, bool on_gpu, std::size_t bytes) {
  memory_plan plan;
  part_of(plan, where, on_gpu).buffers = bytes;
  return plan;
}

inline std::size_t checked_count(const char* name, int value) {
  if (value < 1) {
    fail(name, " is ", value, "; give at least 1");
  }
  return static_cast<std::size_t>(value);
}

}  // namespace detail
}  // namespace shardstep
