#pragma once

// A rank's optimizer states, and the way between their storage and fp32 values.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <shardstep/core/float_environment.hpp>
#include <shardstep/zero/detail/exchange/make_exchange.hpp>

namespace shardstep::detail {

/// It has an array for each of the `state_rows`. Moment blocks hold both of a rule's states in one.
class state_store {
 public:
  state_store(const array_table& table, const engine_setup& setup, lockstep& ranks)
      : queue(ranks, setup),
        places_(table.places),
        exchange_(make_exchange(table, setup, queue)),
        rows_(table.states),
        groups_(groups_of(table.job).begin(), groups_of(table.job).end()) {
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      arrays.emplace_back(table, table.find(array_role::state)[row], rows_.type(row), queue);
    }
  }

  [[nodiscard]] format format_of_group(std::size_t group) const {
    return state_format(groups_[group]);
  }

  /// The array that holds one of a tensor's states. Throws if its rule has no such state.
  [[nodiscard]] const shard_array& array_of(tensor_id tensor, std::size_t state) const {
    const tensor_spec& spec = places_.model.tensor(tensor);
    const std::size_t group = rows_.group(tensor);
    if (const std::size_t count = groups_[group].state_count; state >= count) {
      fail("there is no state ", state, " of ", count,
           groups_.size() > 1 ? concat(" in the rule of tensor '", spec.name, "'") : "",
           "; states count from 0");
    }
    return arrays[rows_.of_group(group).begin + (is_in_blocks(tensor) ? 0 : state)];
  }

  /// Collective. Gives every rank one state of a piece.
  void read(std::size_t state, piece source, std::span<float> values) const {
    exchange_->read(array_of(source.tensor, state), source, values, audience::all_ranks,
                    [&](piece part, std::span<float> some) { read_held(state, part, some); });
  }

  /// Sets whatever this rank holds of one state of a piece.
  void write(std::size_t state, piece target, std::span<const float> values) const {
    for_each_held(target, values,
                  [&](piece part, std::span<const float> some) { write_held(state, part, some); });
    array_of(target.tensor, state).sync();
  }

  /// Throws if that would lose a momentum, because it has no variance to store it against.
  void require_storable(std::size_t state, piece target, std::span<const float> values) const {
    constexpr float least_with_a_square = 1e-17F;
    if (state != 0 || !is_in_blocks(target.tensor)) {
      return;
    }
    for_each_held(target, values, [&](piece part, std::span<const float> momenta) {
      const std::vector<moment_block> blocks = read_blocks(part);
      for (std::size_t i = 0; i < momenta.size(); ++i) {
        const std::size_t at = i + (part.range.begin % moment_block::size);
        const moment_block& block = blocks[at / moment_block::size];
        if (std::abs(momenta[i]) > least_with_a_square &&
            block.variance_codes[at % moment_block::size] == 0) {
          fail("this precision stores the momentum of '", places_.model.tensor(part.tensor).name,
               "' relative to its variance, which is still zero; write state 1 before state 0");
        }
      }
    });
  }

  /// Gets one state of a piece that this rank holds.
  void read_held(std::size_t state, piece source, std::span<float> values) const {
    if (!is_in_blocks(source.tensor)) {
      array_of(source.tensor, state).read(source, values);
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
    if (!is_in_blocks(target.tensor)) {
      array_of(target.tensor, state).write(target, values);
      return;
    }
    std::vector<moment_block> blocks = read_blocks(target);
    std::array<std::vector<float>, 2> both;
    for (std::size_t k = 0; k < both.size(); ++k) {
      both[k].resize(blocks.size() * moment_block::size);
      decode(k, blocks, 0, both[k]);
    }
    const std::size_t first = target.range.begin % moment_block::size;
    std::ranges::copy(values, both[state].data() + first);
    // A block scales its momenta by their largest ratio to the variance's root, so an old momentum
    // over a far smaller variance would round its neighbours to zero. With its default betas,
    // Adam's ratio stays under 8.
    for (std::size_t i = first; state == 1 && i < first + values.size(); ++i) {
      const float most = 8 * std::sqrt(std::abs(both[1][i]));
      both[0][i] = std::copysign(std::min(std::abs(both[0][i]), most), both[0][i]);
    }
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
    array_of(source.tensor, 0).get(source, as_writable_bytes(std::span{blocks}));
    return blocks;
  }

  /// Sets both states of a piece that starts a block, whatever they are stored in.
  void write_blocks(piece target, std::span<const moment_block> blocks) const {
    if (is_in_blocks(target.tensor)) {
      array_of(target.tensor, 0).put(target, as_bytes(blocks));
      return;
    }
    std::vector<float> values(target.range.size());
    for (std::size_t state = 0; state < 2; ++state) {
      decode(state, blocks, 0, values);
      array_of(target.tensor, state).write(target, values);
    }
  }

  /// Collective. After each rank has written its slices, sends them to the ranks that keep copies.
  void replicate() const {
    for (std::size_t row = 0; row < arrays.size(); ++row) {
      if (!arrays[row].is_partial()) {
        exchange_->replicate(arrays[row], {0, places_.buckets()});
        continue;
      }
      for (const tensor_id tensor : places_.model.tensors()) {
        if (rows_.has(row, tensor)) {
          exchange_->replicate(arrays[row], tensor);
        }
      }
    }
    queue.await();
  }

  checked_queue queue;
  std::vector<shard_array> arrays;

 private:
  [[nodiscard]] bool is_in_blocks(tensor_id tensor) const {
    return has_moment_blocks(groups_[rows_.group(tensor)]);
  }

  void for_each_held(piece whole, std::span<const float> values,
                     function_ref<void(piece, std::span<const float>)> visit) const {
    queue->wait(stream::transfer);
    const index_range held =
        whole.range.clipped_to(array_of(whole.tensor, 0).held_range(whole.tensor));
    for_each_chunk(held, values_per_copy, [&](index_range part) {
      visit({whole.tensor, part}, values.subspan(part.begin - whole.range.begin, part.size()));
    });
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

  const placement& places_;
  std::unique_ptr<exchange> exchange_;
  state_rows rows_;
  std::vector<parameter_bytes> groups_;
};

}  // namespace shardstep::detail
