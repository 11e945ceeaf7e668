#pragma once

// What a rank updates, as the updaters take it: in bytes, whatever the rule and the storages.

#include <cstddef>
#include <memory_resource>
#include <optional>
#include <utility>
#include <vector>

#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/zero/detail/store/weight_arrays.hpp>
#include <shardstep/zero/detail/update/rule_ops.hpp>

namespace shardstep::detail {

class owned_pieces {
 public:
  owned_pieces(const array_table& table, const weight_arrays& weights, const shard_array& gradients,
               const shard_array* ema, const std::vector<shard_array>& states)
      : waves(table.waves.size()),
        elements_(table.owned_elements),
        chunk_size_(table.update_chunk) {
    // Each `step_array`, or null for one that is absent.
    std::vector<const shard_array*> arrays{&weights.trained, &gradients,
                                           weights.master ? &*weights.master : nullptr,
                                           weights.host_copy ? &*weights.host_copy : nullptr, ema};
    for (const shard_array& state : states) {
      arrays.push_back(&state);
    }
    for (const shard_array* array : arrays) {
      streams.push_back(
          array == nullptr
              ? file_stream{nullptr, {}, true, true}
              : file_stream{array->file() != nullptr ? &array->file()->file() : nullptr,
                            array->width(), true, true, array->covered()});
    }
    streams[step_array::working].is_read = !has_master(table.job.bytes);
    streams[step_array::gradient].is_written = false;

    for (const piece& mine : table.split.owned_pieces()) {
      const tensor_spec& spec = table.places.model.tensor(mine.tensor);
      piece_memory memory{mine.tensor,
                          {spec.lr_factor, spec.decay_factor},
                          {spec.rounding_id(), mine.range.begin},
                          table.places.position_in(table.states_held(), mine),
                          {}};
      for (std::size_t k = 0; k < arrays.size(); ++k) {
        const bool is_used = k < step_array::first_state
                                 ? arrays[k] != nullptr
                                 : table.states.has(k - step_array::first_state, mine.tensor);
        memory.starts.push_back(is_used && !arrays[k]->on_disk() ? arrays[k]->bytes_at(mine).data()
                                                                 : nullptr);
      }
      waves[table.wave_of(mine.tensor)].push_back(std::move(memory));
    }
  }

  /// The ring through which the files stream, if there are any.
  [[nodiscard]] std::optional<file_ring> make_ring(const array_table& table,
                                                   std::pmr::memory_resource* memory) const {
    std::vector<file_stream> files = streams;
    std::erase_if(files, [](const file_stream& each) { return each.file == nullptr; });
    if (files.empty()) {
      return std::nullopt;
    }
    return file_ring(std::move(files), elements_, chunk_size_, table.bytes(array_role::file_ring),
                     table.job.options.offload.io_uring, memory);
  }

  /// The pieces in each chunk, with the arrays that are in files pointing into `ring`.
  [[nodiscard]] std::vector<piece_list> chunks(const std::optional<file_ring>& ring) const {
    std::vector<piece_list> all(divide_up(elements_, chunk_size_));
    for (const piece_list& wave : waves) {
      for (const piece_memory& whole : wave) {
        for (std::size_t c = whole.position.begin / chunk_size_;
             c * chunk_size_ < whole.position.end; ++c) {
          all[c].push_back(part_of(whole, {c * chunk_size_, (c + 1) * chunk_size_}, ring));
        }
      }
    }
    return all;
  }

  /// The pieces in each wave.
  std::vector<piece_list> waves;
  /// Each `step_array`. One that is absent has no width, and one in memory has no file.
  std::vector<file_stream> streams;

 private:
  [[nodiscard]] piece_memory part_of(piece_memory part, index_range chunk,
                                     const std::optional<file_ring>& ring) const {
    const index_range inside = part.position.clipped_to(chunk);
    const std::size_t skipped = inside.begin - std::exchange(part.position, inside).begin;
    part.origin.first_index += skipped;
    for (std::size_t k = 0; k < streams.size(); ++k) {
      if (ring && streams[k].file != nullptr) {
        part.starts[k] = ring->staged(streams[k].file, inside.begin);
      } else if (part.starts[k] != nullptr) {
        part.starts[k] += streams[k].width.bytes_for(skipped);
      }
    }
    return part;
  }

  std::size_t elements_;
  std::size_t chunk_size_;
};

}  // namespace shardstep::detail
