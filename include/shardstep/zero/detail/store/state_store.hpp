#pragma once

// A rank's optimizer states, and the way between their storage and fp32 values.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <shardstep/core/float_environment.hpp>
#include <shardstep/zero/detail/exchange/make_exchange.hpp>

namespace shardstep::detail {

/// Each state has an array of its own, except that moment blocks hold both states in one.
class state_store {
 public:
  state_store(const array_table& table, const engine_setup& setup, lockstep& ranks)
      : queue(ranks, setup),
        places_(table.places),
        exchange_(make_exchange(table, setup, queue)),
        count_(setup.formats.bytes.state_count),
        in_blocks_(setup.formats.state == format::moment_block) {
    for (std::size_t k = 0; k < state_array_count(setup.formats.bytes); ++k) {
      arrays.emplace_back(table, array_role::state, setup.formats.state, queue);
    }
  }

  /// The array that holds a state. Throws if there is no such state.
  [[nodiscard]] const shard_array& array_of(std::size_t state) const {
    if (state >= count_) {
      fail("there is no state ", state, " of ", count_, "; states count from 0");
    }
    return arrays[in_blocks_ ? 0 : state];
  }

  /// Collective. Gives every rank one state of a piece.
  void read(std::size_t state, piece source, std::span<float> values) const {
    exchange_->read(array_of(state), source, values, audience::all_ranks,
                    [&](piece part, std::span<float> some) { read_held(state, part, some); });
  }

  /// Gets one state of a piece that this rank holds.
  void read_held(std::size_t state, piece source, std::span<float> values) const {
    if (!in_blocks_) {
      array_of(state).read(source, values);
      return;
    }
    for_each_chunk(source.range, values_per_copy, [&](index_range part) {
      decode(state, read_blocks({source.tensor, part}), part.begin % moment_block::size,
             values.subspan(part.begin - source.range.begin, part.size()));
    });
  }

  /// Sets one state of a piece that this rank holds, rounding to nearest. A block stores momentum
  /// relative to variance, so write the variance first.
  void write_held(std::size_t state, piece target, std::span<const float> values) const {
    if (!in_blocks_) {
      array_of(state).write(target, values);
      return;
    }
    std::vector<moment_block> blocks = read_blocks(target);
    std::array<std::vector<float>, 2> both;
    for (std::size_t k = 0; k < both.size(); ++k) {
      both[k].resize(blocks.size() * moment_block::size);
      decode(k, blocks, 0, both[k]);
    }
    std::ranges::copy(values, both[state].data() + target.range.begin % moment_block::size);
    for (std::size_t b = 0; b < blocks.size(); ++b) {
      blocks[b].assign(std::span{both[0]}.subspan(b * moment_block::size, moment_block::size),
                       std::span{both[1]}.subspan(b * moment_block::size, moment_block::size));
    }
    write_blocks(from_start_of_block(target), blocks);
  }

  /// The blocks that cover a piece that this rank holds. The states must be stored in blocks.
  [[nodiscard]] std::vector<moment_block> read_blocks(piece source) const {
    source = from_start_of_block(source);
    std::vector<moment_block> blocks(moment_block::count_for(source.range.size()));
    arrays[0].get(source, as_writable_bytes(std::span{blocks}));
    return blocks;
  }

  /// Sets both states of a piece that starts a block, whatever they are stored in.
  void write_blocks(piece target, std::span<const moment_block> blocks) const {
    if (in_blocks_) {
      arrays[0].put(target, as_bytes(blocks));
      return;
    }
    std::vector<float> values(target.range.size());
    for (std::size_t state = 0; state < arrays.size(); ++state) {
      decode(state, blocks, 0, values);
      arrays[state].write(target, values);
    }
  }

  /// Collective. After each rank has written its slices, sends them to the ranks that keep copies.
  void replicate() const {
    for (const shard_array& array : arrays) {
      exchange_->replicate(array, {0, places_.buckets()});
    }
    queue.await();
  }

  checked_queue queue;
  std::vector<shard_array> arrays;

 private:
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

  const placement& places_;
  std::unique_ptr<exchange> exchange_;
  std::size_t count_;
  bool in_blocks_;
};

}  // namespace shardstep::detail
