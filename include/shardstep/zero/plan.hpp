#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <shardstep/detail/file/file_array.hpp>
#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/array_sizes.hpp>
#include <shardstep/zero/memory_plan.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/partition.hpp>

namespace shardstep {

/// All that decides a rank's memory, apart from the layout.
struct job_shape {
  parameter_bytes bytes{};
  zero_stage stage{0};
  int ranks = 1;
  bool on_gpu = false;
  zero_options options{};
};

namespace detail {

/// Adds up arrays and buffers in the tiers that they end up in.
class plan_builder {
 public:
  explicit plan_builder(bool on_gpu) : on_gpu_(on_gpu) {}

  void add_array(purpose kind, tier where, std::size_t bytes) {
    part_of(plan, where, on_gpu_).*kind +=
        where == tier::disk ? file_array::file_bytes(bytes) : bytes;
    add_buffer(tier::host, where == tier::disk ? file_array::buffer_bytes(bytes) : 0);
  }
  void add_buffer(tier where, std::size_t bytes) { part_of(plan, where, on_gpu_).buffers += bytes; }

  memory_plan plan;

 private:
  bool on_gpu_;
};

inline void plan_weights(plan_builder& out, const placement& places, const job_shape& job) {
  const offload_options& offload = job.options.offload;
  const bool offloaded = is_offloaded(offload.weights, job.on_gpu);
  for (const segment kind : {segment::trained, segment::frozen}) {
    out.add_array(&memory_use::weights, offload.weights,
                  job.bytes.weight * held_elements(places, kind, holding_of_weights(job.stage)));
  }
  out.add_buffer(tier::device, job.bytes.weight * size_gather_rooms(places, job.stage, job.options,
                                                                    offloaded, job.bytes.weight)
                                                      .elements());
}

inline std::size_t summed_gradient_bytes(const job_shape& job) {
  return job.options.max_micro_batches > 1 ? sizeof(float) : job.bytes.gradient;
}

inline void plan_gradients(plan_builder& out, const placement& places, const job_shape& job) {
  const std::size_t sum = summed_gradient_bytes(job);
  out.add_array(&memory_use::gradients, job.options.offload.gradients,
                sum * held_elements(places, segment::trained, holding_of_gradients(job.stage)));
  out.add_buffer(
      tier::device,
      job.bytes.gradient * size_gradient_rooms(places, job.stage, job.options).elements() +
          arrival_bytes(places, job.stage, job.options, job.bytes.gradient) +
          sum * staged_gradients(places, job.options));
}

inline void plan_states(plan_builder& out, const placement& places, const job_shape& job) {
  const offload_options& offload = job.options.offload;
  const std::size_t owned = held_elements(places, segment::trained, holding_of_states(job.stage));
  const std::size_t copy = needs_host_copy(job.bytes, job.on_gpu, offload) ? job.bytes.weight : 0;
  out.add_array(&memory_use::states, offload.states, job.bytes.master * owned);
  out.add_array(&memory_use::states, offload.states, copy * owned);
  for (std::size_t k = 0; k < state_array_count(job.bytes); ++k) {
    out.add_array(&memory_use::states, offload.states, state_width(job.bytes).bytes_for(owned));
  }

  const std::size_t chunk = update_chunk_size(owned, job.bytes, offload);
  const std::size_t sum = summed_gradient_bytes(job);
  if (offload.states == tier::disk) {
    const std::size_t others = job.bytes.master + copy +
                               (offload.weights == tier::disk ? job.bytes.weight : 0) +
                               (offload.gradients == tier::disk ? sum : 0);
    out.add_buffer(tier::host, file_ring::footprint(
                                   owned, chunk, others * chunk + state_bytes(job.bytes, chunk)));
  }
  if (job.on_gpu && offload.states != tier::device) {
    const bool narrows = offload.weights == tier::device && has_master(job.bytes);
    out.add_buffer(tier::host,
                   bus_ring_size(owned, chunk) * ((offload.gradients == tier::device ? sum : 0) +
                                                  (narrows ? job.bytes.weight : 0)));
  }
}

inline memory_plan plan_memory(const placement& places, const job_shape& job) {
  checked_count("max_micro_batches", job.options.max_micro_batches);
  plan_builder out(job.on_gpu);
  plan_weights(out, places, job);
  plan_gradients(out, places, job);
  plan_states(out, places, job);
  return out.plan;
}

}  // namespace detail

/// What each rank of an optimizer with these arguments will hold: its `memory()`. This is pure
/// arithmetic, in time proportional to the number of tensors.
[[nodiscard]] inline memory_plan plan_memory(const layout& model, const job_shape& job) {
  detail::check_offload(job.options.offload, job.stage);
  const partition split(model, job.stage, 0, job.ranks,
                        detail::buckets_for(job.options, job.on_gpu));
  return detail::plan_memory(placement_of(split), job);
}

}  // namespace shardstep
