#pragma once

// How long each of a rank's arrays is: arithmetic only. The containers allocate what these say.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <shardstep/core/blocks.hpp>
#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/placement.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep::detail {

/// What a rank holds of an array over the model.
enum class holding : std::uint8_t { own_slices, own_slices_and_resident, everything };

inline holding holding_of_states(zero_stage stage) {
  return stage.shards_states() ? holding::own_slices : holding::everything;
}
inline holding holding_of_gradients(zero_stage stage) {
  return stage.shards_gradients() ? holding::own_slices_and_resident : holding::everything;
}
inline holding holding_of_weights(zero_stage stage) {
  return stage.shards_weights() ? holding::own_slices_and_resident : holding::everything;
}

inline bool holds_whole(const placement& places, holding held, std::size_t bucket) {
  return places.world_size == 1 || held == holding::everything ||
         (held == holding::own_slices_and_resident && bucket == resident_bucket);
}

/// The elements that are held of the buckets before `end`.
inline std::size_t held_before(const placement& places, segment kind, holding held,
                               std::size_t end) {
  const std::size_t own = end == 0 ? 0 : places.slice(kind, end - 1).end;
  if (held == holding::everything) {
    return own * places.world_size;
  }
  const bool resident = held == holding::own_slices_and_resident && end > resident_bucket;
  return own +
         (resident ? places.slice(kind, resident_bucket).size() * (places.world_size - 1) : 0);
}

inline std::size_t held_elements(const placement& places, segment kind, holding held) {
  return held_before(places, kind, held, places.buckets());
}

/// Where a piece that `rank` holds lies in such an array.
inline index_range position_in(const placement& places, holding held, piece wanted, int rank) {
  const segment kind = places.segment_of(wanted.tensor);
  const std::size_t bucket = places.bucket_of(wanted.tensor);
  const std::size_t slices_skipped =
      holds_whole(places, held, bucket) ? 0 : static_cast<std::size_t>(rank);
  const std::size_t begin = held_before(places, kind, held, bucket) +
                            places.offset_in_bucket(wanted.tensor) + wanted.range.begin -
                            slices_skipped * places.slice(kind, bucket).size();
  return {begin, begin + wanted.range.size()};
}

inline std::size_t gathered_size(const placement& places, unit_id unit) {
  return places.extent(segment::trained, unit).size() + places.extent(segment::frozen, unit).size();
}

/// Buffers into which whole units are gathered: some for the caller's handles, which take any unit,
/// and some for units that are fetched ahead.
struct gather_room_sizes {
  std::size_t largest_unit = 0;
  std::size_t handles = 0;
  std::size_t largest_prefetched = 0;
  std::size_t prefetched = 0;

  [[nodiscard]] std::size_t elements() const {
    return handles * largest_unit + prefetched * largest_prefetched;
  }
};

/// `offloaded`: the weights are in other memory than the device's.
inline gather_room_sizes size_gather_rooms(const placement& places, zero_stage stage,
                                           const zero_options& options, bool offloaded,
                                           std::size_t element_bytes) {
  constexpr std::size_t deepest_prefetch = 16;
  const std::size_t budget = options.prefetch_bytes.value_or(SIZE_MAX) / element_bytes;
  gather_room_sizes rooms;
  std::size_t units = 0;
  for (const unit_id unit : places.model.units()) {
    if (offloaded || !holds_whole(places, holding_of_weights(stage), places.bucket_of(unit))) {
      const std::size_t size = gathered_size(places, unit);
      ++units;
      rooms.largest_unit = std::max(rooms.largest_unit, size);
      rooms.largest_prefetched = std::max(rooms.largest_prefetched, size <= budget ? size : 0);
    }
  }
  rooms.handles = std::min(units, checked_count("max_gathered_units", options.max_gathered_units));
  if (options.overlap && units > 1 && rooms.largest_prefetched > 0) {
    rooms.prefetched = options.prefetch_bytes
                           ? std::min({budget / rooms.largest_prefetched, units, deepest_prefetch})
                           : 1;
  }
  return rooms;
}

/// With one micro-batch and sums in memory, the backward pass writes straight into those of a unit
/// that is held whole.
inline bool sums_take_backward_pass(const zero_options& options) {
  return options.max_micro_batches == 1 && options.offload.gradients != tier::disk;
}
inline bool opens_in_place(const placement& places, zero_stage stage, bool sums_take_it,
                           unit_id unit) {
  return sums_take_it && holds_whole(places, holding_of_gradients(stage), places.bucket_of(unit));
}

/// Buffers for the gradients of other units. With overlap there is a spare, so that one is filled
/// while another is still being sent.
struct gradient_room_sizes {
  std::size_t largest_unit = 0;
  std::size_t count = 0;

  [[nodiscard]] std::size_t elements() const { return count * largest_unit; }
};

inline gradient_room_sizes size_gradient_rooms(const placement& places, zero_stage stage,
                                               const zero_options& options) {
  gradient_room_sizes rooms;
  for (const unit_id unit : places.model.units()) {
    if (!opens_in_place(places, stage, sums_take_backward_pass(options), unit)) {
      rooms.largest_unit =
          std::max(rooms.largest_unit, places.extent(segment::trained, unit).size());
    }
  }
  const bool leaves = places.world_size > 1 || options.offload.gradients == tier::disk;
  const bool spare = options.overlap && stage.shards_gradients() && leaves;
  rooms.count =
      std::min(checked_count("max_open_gradients", options.max_open_gradients) + (spare ? 1 : 0),
               places.model.units().size());
  return rooms;
}

/// Bytes in which every rank's share of a reduction arrives: a block or more from each.
inline std::size_t arrival_bytes(const placement& places, zero_stage stage,
                                 const zero_options& options, std::size_t gradient_bytes) {
  std::size_t largest_slice = 0;
  std::size_t widest = 0;
  for (std::size_t bucket = 0; bucket < places.buckets() && places.world_size > 1; ++bucket) {
    const std::size_t size = places.slice(segment::trained, bucket).size();
    const bool summed_first =
        options.max_micro_batches > 1 && holds_whole(places, holding_of_gradients(stage), bucket);
    const std::size_t width = summed_first ? sizeof(float) : gradient_bytes;
    largest_slice = std::max(largest_slice, size * width);
    widest = std::max(widest, size > 0 ? width : 0);
  }
  if (widest == 0) {
    return 0;
  }
  const std::size_t block = block_size * widest;
  const std::size_t blocks = options.reduce_buffer_bytes / places.world_size / block;
  return places.world_size * std::min(largest_slice, std::max<std::size_t>(blocks, 1) * block);
}

/// Gradients in a file pass through memory a slice at a time.
inline std::size_t staged_gradients(const placement& places, const zero_options& options) {
  std::size_t largest = 0;
  for (std::size_t bucket = 0; bucket < places.buckets(); ++bucket) {
    largest = std::max(largest, places.slice(segment::trained, bucket).size());
  }
  return options.offload.gradients == tier::disk ? largest : 0;
}

/// How many of its `owned` elements a rank updates at a time, if the states are offloaded.
inline std::size_t update_chunk_size(std::size_t owned, parameter_bytes bytes,
                                     const offload_options& offload) {
  if (offload.states != tier::disk) {
    return round_up(std::min(std::max(owned, block_size), offload.chunk_size), block_size);
  }
  const std::size_t granule =
      std::max({file_ring::granule_of({sizeof(bf16)}), file_ring::granule_of({bytes.master}),
                file_ring::granule_of(state_width(bytes))});
  return file_ring::chunk_size_for(owned, offload.file_chunk_size, granule);
}

/// If the CPU updates weights that a GPU holds, it needs a copy of whatever a step reads.
inline bool needs_host_copy(parameter_bytes bytes, bool on_gpu, const offload_options& offload) {
  return !has_master(bytes) && on_gpu && offload.weights == tier::device &&
         offload.states != tier::device;
}

/// Chunks on their way between a GPU and the CPU's update: down, being updated, and up.
inline constexpr std::size_t bus_ring_depth = 3;

inline std::size_t bus_ring_size(std::size_t owned, std::size_t chunk_size) {
  return std::min(owned, bus_ring_depth * chunk_size);
}

}  // namespace shardstep::detail
