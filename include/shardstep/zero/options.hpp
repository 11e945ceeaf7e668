#pragma once

// The settings of a ZeRO job. These are aggregates, so a new field goes at the end.

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/training/loss_scaler.hpp>
#include <shardstep/zero/caller_buffers.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep {

/// How units are grouped into messages. All sizes are in elements.
struct bucket_options {
  /// Units up to this size are **resident**: every rank keeps their weights and gradients whole, as
  /// at stage 1, and they all share one reduction and one gather per step. Their micro-batches
  /// add up before the ranks do, which can round differently.
  std::size_t largest_resident_unit = std::size_t{1} << 15U;
  /// Small units beyond this total are sharded like any other.
  std::size_t resident_total = std::size_t{1} << 24U;
  /// At stages 1 and 2, a rank updates about this much before it starts to send the new weights, if
  /// it has to send them.
  std::size_t update_wave = std::size_t{1} << 22U;
};

/// Where something is kept. For the CPU device the first two are the same memory.
enum class tier : std::uint8_t { device, host, disk };

/// ZeRO-Offload and ZeRO-Infinity: what a rank keeps in pinned host memory or in files. It changes
/// no result, except that offloaded weights are never resident; see `bucket_options`.
struct offload_options {
  /// Where optimizer states and any master weights or remainders are kept. Off the device, the CPU
  /// updates them. This needs stage 1 or higher.
  tier states = tier::device;
  /// Where this rank's slices of the weights are kept. This needs stage 3, and the weights can be
  /// no further from the device than the states.
  tier weights = tier::device;
  /// Where its slices of the gradients are kept: on the device, or on disk if the weights are too.
  tier gradients = tier::device;
  /// The folder for `tier::disk`. It is made if need be, and jobs may share it.
  std::string folder{};
  /// The most elements that are updated at a time, from host memory and from files.
  std::size_t chunk_size = std::size_t{1} << 22U;
  std::size_t file_chunk_size = std::size_t{1} << 20U;
  /// CPU threads for a GPU rank's update; 0 takes this rank's share.
  int threads = 0;
  /// Whether to use io_uring and direct I/O where they work. `file_io()` says which are in use.
  bool io_uring = true;
  bool direct_io = true;
  /// Whether a GPU's gradients go to states in host memory during the backward pass, and not in the
  /// step. That pins room for all of a rank's gradients, so it is left off where they would not
  /// fit.
  bool download_early = true;

  /// Offloads to `where` everything that this stage allows.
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
  /// False ignores the machine's limits, say to count on swap. `host` and `gpu` still hold.
  bool check_machine = true;
};

/// How the ranks' gradients are added.
enum class reduction_method : std::uint8_t {
  /// In fp32 and in a fixed order, so with the same bits on every communicator.
  ordered,
  /// By MPI's or NCCL's own reduce-scatter, which a network may carry out. Its order is theirs, so
  /// results may differ from one run to the next. Other communicators print a notice, and use
  /// `ordered`.
  native
};

/// For a size that the optimizer is to choose.
inline constexpr std::size_t automatic_size = SIZE_MAX;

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
  /// Bounds the buffer in which other ranks' gradients arrive. It never changes an ordered sum.
  std::size_t reduce_buffer_bytes = automatic_size;
  /// Whether transfers run beside the caller's work and the update. It never changes a result.
  bool overlap = true;
  /// Memory for units that are gathered before they are asked for. Unset: enough for one unit.
  std::optional<std::size_t> prefetch_bytes{};
  bucket_options buckets{};
  offload_options offload{};
  memory_budget budget{};
  /// A borrowed allocator for all that is kept in the device's memory; null takes the default.
  std::pmr::memory_resource* memory = nullptr;
  /// Whether CPU ranks on one host keep one copy of the weights, and read each other's gradients in
  /// place. It never changes a result. Turn it off where reading another NUMA node's memory costs
  /// more than a copy. `exchange()` says what is in use.
  bool share_memory = true;
  /// Hybrid sharding: so many copies of the model, each sharded over its own consecutive ranks.
  /// Their gradients are averaged once a step. It must divide the number of ranks.
  int replicas = 1;
  reduction_method reduction = reduction_method::ordered;
  /// An ordered sum adds each group of so many consecutive ranks, and then the groups. Equal sizes
  /// give equal bits. It must divide a replica's ranks, or cover them all. 0 takes the size in a
  /// checkpoint that is loaded, or else the ranks on each host.
  int group_size = 0;
  /// At stages 0 and 1, leaves all reductions to `step`, so that `reduce` is never collective.
  bool reduce_at_step = false;
  /// Whether a step leaves a tensor alone if no rank gave it a gradient, so that each tensor has
  /// its own step count, as in PyTorch. Otherwise such a tensor is stepped with a gradient of zero.
  bool skip_unused = false;
  /// If this is set, each step ends with e = e + (1 - ema_decay) (w - e): an exponential moving
  /// average of the weights, in fp32, which is kept where the states are. The first step copies.
  std::optional<double> ema_decay{};
  /// At stages 0 and 1, the caller's own weights and gradients, in place of the optimizer's. The
  /// loop is then forward, backward and `step`.
  std::optional<caller_buffers> buffers{};
  /// For debugging. Every handle gets a buffer, which is filled with NaN once the handle is
  /// released or reduced, so a read through a stale pointer soon after spoils the loss. It is
  /// slower, and changes no result of a trainer that has no such pointer.
  bool poison_released = false;
  /// Sets host memory aside for a copy of this rank's share of a checkpoint, frozen tensors apart.
  /// A step after a save in the background then waits only for that copy, and not for the disk.
  bool snapshot_buffer = false;
};

/// All that decides a rank's memory, apart from the layout.
struct job_shape {
  parameter_bytes bytes{};
  zero_stage stage{0};
  int ranks = 1;
  bool on_gpu = false;
  zero_options options{};
  /// Whether all ranks are threads or MPI processes on one host, and so can share memory.
  bool one_host = false;
  /// The states of each group's rule, by `tensor_spec::group`. Empty: all have those of `bytes`.
  std::vector<parameter_bytes> groups{};
};

}  // namespace shardstep
