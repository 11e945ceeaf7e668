#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/shard_array.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep::detail {

/// "fp32", "bf16" or "moment_block".
inline const char* state_storage_name(parameter_bytes bytes) {
  if (has_moment_blocks(bytes)) {
    return "moment_block";
  }
  return bytes.state == sizeof(bf16) ? element_name<bf16> : element_name<float>;
}

/// All of `state_shard` that does not depend on the storage's type.
template <compute_device Device>
class state_store {
 public:
  /// Gives every rank the `state`-th state of a tensor from index `first` on.
  void read(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    const piece source = checked_piece(team_.model(), tensor, first, values.size());
    shard_array& from = array_of(state);
    if (const tensor_spec& spec = team_.model().tensor(tensor); spec.frozen) {
      fail("tensor '", spec.name, "' is frozen and has no state");
    }
    team_.agree({operation::read_state, index_of(tensor), checksum(source.range, state)});
    from.read(queue_, source, values,
              [&](piece part, std::span<float> some) { download(state, part, some); });
  }

  [[nodiscard]] memory_plan memory() const {
    memory_plan use;
    for (const shard_array& array : arrays_) {
      use = use + array.memory(&memory_use::states);
    }
    return use;
  }

 protected:
  state_store(team members, parameter_bytes bytes, const zero_options& options,
              const Device& device)
      : team_(std::move(members)),
        bytes_(bytes),
        queue_(device, team_.ranks(), checked_offload(options, team_.split().stage())) {
    arrays_.reserve(state_array_count(bytes));
    for (std::size_t k = 0; k < state_array_count(bytes); ++k) {
      arrays_.emplace_back(team_, segment::trained, holding_of_states(team_.split().stage()),
                           state_width(bytes), queue_, options.offload.states, options.offload);
    }
  }

  static std::string describe_settings(parameter_bytes bytes, const zero_options& options) {
    return concat(bytes.state_count, " states in ", state_storage_name(bytes), "\n",
                  describe_files(options.offload));
  }

  [[nodiscard]] bool in_blocks() const { return has_moment_blocks(bytes_); }

  shard_array& array_of(std::size_t state) {
    if (state >= bytes_.state_count) {
      fail("there is no state ", state, " of ", bytes_.state_count, "; states count from 0");
    }
    return arrays_[in_blocks() ? 0 : state];
  }

 private:
  template <element_type, element_type, compute_device>
  friend class optimizer_core;
  template <class>
  friend class state_of_core;

  /// These four take pieces that are held.
  void download(std::size_t state, piece source, std::span<float> values) {
    if (in_blocks()) {
      for_each_chunk(source.range, values_per_copy, [&](index_range part) {
        const std::vector<moment_block> blocks = blocks_around({source.tensor, part});
        decode(state, blocks, part.begin % moment_block::size,
               values.subspan(part.begin - source.range.begin, part.size()));
      });
    } else if (bytes_.state == sizeof(bf16)) {
      array_of(state).template download_as<bf16>(queue_, source, values);
    } else {
      array_of(state).template download_as<float>(queue_, source, values);
    }
  }

  /// Rounds to nearest. A block stores momentum relative to variance, so write that first.
  void write(std::size_t state, piece target, std::span<const float> values) {
    if (in_blocks()) {
      std::vector<moment_block> blocks = blocks_around(target);
      std::array<std::vector<float>, 2> both;
      for (std::size_t k = 0; k < both.size(); ++k) {
        both[k].resize(blocks.size() * moment_block::size);
        decode(k, blocks, 0, both[k]);
      }
      const std::size_t skipped = target.range.begin % moment_block::size;
      std::copy(values.begin(), values.end(), both[state].data() + skipped);
      for (std::size_t b = 0; b < blocks.size(); ++b) {
        blocks[b].assign(std::span{both[0]}.subspan(b * moment_block::size, moment_block::size),
                         std::span{both[1]}.subspan(b * moment_block::size, moment_block::size));
      }
      arrays_[0].put(queue_, from_start_of_block(target), as_bytes(std::span{blocks}));
    } else if (bytes_.state == sizeof(bf16)) {
      array_of(state).template write_as<bf16>(queue_, target, values);
    } else {
      array_of(state).template write_as<float>(queue_, target, values);
    }
  }

  /// Only `in_blocks`.
  [[nodiscard]] std::vector<moment_block> blocks_around(piece source) {
    source = from_start_of_block(source);
    std::vector<moment_block> blocks(moment_block::count_for(source.range.size()));
    arrays_[0].get(queue_, source, as_writable_bytes(std::span{blocks}));
    return blocks;
  }

  /// In any storage. `target` starts a block.
  void write_blocks(piece target, std::span<const moment_block> blocks) {
    if (in_blocks()) {
      arrays_[0].put(queue_, target, as_bytes(blocks));
      return;
    }
    std::vector<float> values(target.range.size());
    for (std::size_t state = 0; state < arrays_.size(); ++state) {
      decode(state, blocks, 0, values);
      write(state, target, values);
    }
  }

  static piece from_start_of_block(piece part) {
    part.range.begin -= part.range.begin % moment_block::size;
    return part;
  }

  static void decode(std::size_t state, std::span<const moment_block> blocks, std::size_t first,
                     std::span<float> values) {
    const default_float_environment mode;
    for (std::size_t i = first; i < first + values.size(); ++i) {
      const moment_block& block = blocks[i / moment_block::size];
      const std::size_t k = i % moment_block::size;
      values[i - first] = state == 0 ? block.momentum(k) : block.variance(k);
    }
  }

  team team_;
  parameter_bytes bytes_;
  side_queue<Device> queue_;
  std::vector<shard_array> arrays_;
};

}  // namespace shardstep::detail
