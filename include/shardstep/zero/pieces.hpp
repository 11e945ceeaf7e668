#pragma once

// What a rank updates, as the updaters take it: in bytes, whatever the rule and the storages.

#include <cstddef>
#include <memory_resource>
#include <optional>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/zero/shard_array.hpp>

namespace shardstep::detail {

/// The numbers of a step's arrays. See `weight_arrays` for the third and the fourth.
struct step_array {
  static constexpr std::size_t working = 0;
  static constexpr std::size_t gradient = 1;
  static constexpr std::size_t extra = 2;
  static constexpr std::size_t host_copy = 3;
  static constexpr std::size_t first_state = 4;
};

/// One piece that this rank updates.
struct piece_memory {
  tensor_factors factors;
  rounding_origin origin;
  /// Where it lies among the rank's slices, and so in any file.
  index_range position;
  /// Where it starts in each `step_array`; null in one that is absent or in a file.
  std::vector<std::byte*> starts;
};

using piece_list = std::vector<piece_memory>;

/// All that a rank updates.
struct owned_memory {
  /// The pieces, in the groups that are updated together.
  std::vector<piece_list> waves;
  /// Each `step_array`. One that is absent has no width, and one in memory no file.
  std::vector<file_stream> arrays;
  /// In the rank's slices, padding included; and how many are updated at a time if offloaded.
  std::size_t elements = 0;
  std::size_t chunk_size = 0;

  /// `arrays` has each `step_array`, or null.
  static owned_memory of(const partition& split, const std::vector<shard_array*>& arrays,
                         parameter_bytes bytes, const offload_options& offload) {
    const placement& places = placement_of(split);
    const holding held = holding_of_states(split.stage());
    const std::size_t elements = held_elements(places, segment::trained, held);
    owned_memory all{std::vector<piece_list>(places.waves().size()),
                     {},
                     elements,
                     update_chunk_size(elements, bytes, offload)};
    for (const shard_array* array : arrays) {
      all.arrays.push_back(array != nullptr ? file_stream{array->file(), array->width(), true, true}
                                            : file_stream{});
    }
    all.arrays[step_array::working].is_read = !has_master(bytes);
    all.arrays[step_array::gradient].is_written = false;

    for (const piece& mine : split.owned_pieces()) {
      const tensor_spec& spec = split.layout().tensor(mine.tensor);
      piece_memory memory{{spec.lr_factor, spec.decay_factor},
                          {spec.rounding_id(), mine.range.begin},
                          position_in(places, held, mine, split.rank()),
                          {}};
      for (shard_array* array : arrays) {
        const bool in_memory = array != nullptr && !array->on_disk();
        memory.starts.push_back(in_memory ? array->bytes_at(mine).data() : nullptr);
      }
      all.waves[places.wave_of(mine.tensor)].push_back(std::move(memory));
    }
    return all;
  }

  /// The ring through which the files stream, if there are any.
  [[nodiscard]] std::optional<file_ring> make_ring(bool try_uring,
                                                   std::pmr::memory_resource* memory) const {
    std::vector<file_stream> streams = arrays;
    std::erase_if(streams, [](const file_stream& stream) { return stream.file == nullptr; });
    if (streams.empty()) {
      return std::nullopt;
    }
    return file_ring(std::move(streams), elements, chunk_size, try_uring, memory);
  }

  /// The pieces in each chunk, with the arrays that are in files pointing into `ring`.
  [[nodiscard]] std::vector<piece_list> chunks(const std::optional<file_ring>& ring) const {
    std::vector<piece_list> all(divide_up(elements, chunk_size));
    for (const piece_list& wave : waves) {
      for (const piece_memory& whole : wave) {
        for (std::size_t c = whole.position.begin / chunk_size; c * chunk_size < whole.position.end;
             ++c) {
          all[c].push_back(part_of(whole, {c * chunk_size, (c + 1) * chunk_size}, ring));
        }
      }
    }
    return all;
  }

 private:
  [[nodiscard]] piece_memory part_of(piece_memory part, index_range chunk,
                                     const std::optional<file_ring>& ring) const {
    const index_range inside = part.position.clipped_to(chunk);
    const std::size_t skipped = inside.begin - std::exchange(part.position, inside).begin;
    part.origin.first_index += skipped;
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      part.starts[k] = ring && arrays[k].file != nullptr
                           ? ring->staged(arrays[k].file, inside.begin)
                           : part.starts[k] + arrays[k].width.bytes_for(skipped);
    }
    return part;
  }
};

}  // namespace shardstep::detail
