#pragma once

// Which settings can work, and what follows from them.

#include <algorithm>
#include <cstddef>
#include <span>

#include <shardstep/core/error.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep::detail {

inline std::size_t checked_count(const char* name, int value) {
  if (value < 1) {
    fail(name, " is ", value, "; give at least 1");
  }
  return static_cast<std::size_t>(value);
}

/// The ranks of one replica. Throws unless the replicas and the groups divide `ranks`.
inline int checked_shards(const zero_options& options, int ranks) {
  if (options.replicas < 1 || ranks % options.replicas != 0) {
    fail("replicas is ", options.replicas, "; give a divisor of the number of ranks, which is ",
         ranks);
  }
  const int shards = ranks / options.replicas;
  if (const int size = options.group_size;
      size < 0 || (size > 0 && size < shards && shards % size != 0)) {
    fail("group_size is ", size, "; give a number that divides the ", shards,
         " ranks of a replica, or 0");
  }
  return shards;
}

/// Refuses tiers that do not go with each other or with the stage.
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

/// The same for a job that is about to run, which unlike a plan needs a folder for its files.
inline void check_offload_to_run(const offload_options& offload, zero_stage stage) {
  check_offload(offload, stage);
  if (offload.states == tier::disk && offload.folder.empty()) {
    fail("offloading to disk needs a folder; set offload.folder");
  }
}

/// Whether `where` is other memory than the device's.
constexpr bool is_offloaded(tier where, bool on_gpu) {
  return where == tier::disk || (where == tier::host && on_gpu);
}

/// Whether the ranks read each other's memory in place, and so copy nothing.
inline bool exchanges_in_place(const job_shape& job) {
  return job.one_host && job.ranks > 1 && !job.on_gpu && job.options.share_memory &&
         job.options.memory == nullptr && job.options.replicas == 1 &&
         job.options.reduction == reduction_method::ordered && !job.options.buffers;
}

/// Refuses what the caller's own buffers cannot do.
inline void check_lending(const zero_options& options, zero_stage stage) {
  if (options.buffers && stage.shards_gradients()) {
    fail("the caller's buffers are whole, so they need ZeRO stage 0 or 1, not stage ",
         stage.number(), "; for that stage, use gather and gradients in place of options.buffers");
  }
  if (options.buffers && options.max_micro_batches != 1) {
    fail("max_micro_batches is ", options.max_micro_batches,
         " with the caller's buffers; leave it at 1, and add micro-batches up in your gradients");
  }
}

/// The bytes of each group, of which there is at least one.
inline std::span<const parameter_bytes> groups_of(const job_shape& job) {
  return job.groups.empty() ? std::span{&job.bytes, 1} : std::span{job.groups};
}

inline std::size_t checked_group(const tensor_spec& tensor, std::size_t rules) {
  if (tensor.group >= rules) {
    fail("tensor '", tensor.name, "' is in group ", tensor.group, ", but the number of rules is ",
         rules, "; give a rule for each group, counting from 0");
  }
  return tensor.group;
}

inline std::size_t group_of(const job_shape& job, const tensor_spec& tensor) {
  return job.groups.empty() ? 0 : checked_group(tensor, job.groups.size());
}

inline bool orthogonalizes(const job_shape& job) {
  return std::ranges::any_of(groups_of(job), &parameter_bytes::orthogonalizes);
}

/// Muon replaces the gradients in the step, so with it none can go earlier.
inline bool downloads_gradients_early(const job_shape& job) {
  return job.on_gpu && job.options.offload.states == tier::host && job.options.overlap &&
         job.options.offload.download_early && !orthogonalizes(job);
}

/// Offloaded weights are never resident, since the point is to keep them off the device.
inline bucket_options buckets_for(const zero_options& options, bool on_gpu) {
  bucket_options buckets = options.buckets;
  if (is_offloaded(options.offload.weights, on_gpu)) {
    buckets.largest_resident_unit = 0;
  }
  return buckets;
}

}  // namespace shardstep::detail
