#pragma once

// The states of a ZeRO optimizer as a container of their own, for a trainer that writes its own
// step.

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>

namespace shardstep {

/// One rank's optimizer states, which start at zero; sharded from stage 1.
template <precision_policy Precision, compute_device Device = cpu<>>
class state_shard {
 public:
  /// The type of a state that has an array of its own.
  using element = detail::storage_for_states<typename Precision::state, 1>;

  /// Collective. `state_count` is the rule's: 2 for Adam, 1 for Lion and Adagrad.
  state_shard(const partition& split, communicator_ref ranks, std::size_t state_count,
              const zero_options& options = {}, const Device& device = {})
      : engine_(
            std::make_unique<detail::engine>(detail::stores::states, split, ranks,
                                             detail::storage_formats::of<Precision>(state_count),
                                             options, detail::zero_backend<Device>::ops(device))) {}

  /// One state of an owned piece. States count from 0.
  [[nodiscard]] std::span<element> owned(std::size_t state, piece mine) {
    if (in_blocks()) {
      detail::fail("these two states are stored together; use owned_moments");
    }
    return detail::bytes_as<element>(engine_->owned(detail::owned_array::state, mine, state));
  }

  /// Both states of an owned piece, which starts at a multiple of `moment_block::size`.
  [[nodiscard]] std::span<moment_block> owned_moments(piece mine)
    requires std::same_as<typename Precision::state, moment_block>
  {
    if (!in_blocks() || mine.range.begin % moment_block::size != 0) {
      detail::fail("owned_moments needs two states, and a piece that starts at a multiple of ",
                   moment_block::size, "; use owned for a rule with any other number of states");
    }
    return detail::bytes_as<moment_block>(engine_->owned(detail::owned_array::state, mine));
  }

  /// Collective. Gives every rank one state of a tensor from index `first` on.
  void read(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read_state(state, tensor, first, values);
  }

  /// What this container holds.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }

 private:
  [[nodiscard]] bool in_blocks() const {
    return engine_->formats().state == detail::format::moment_block;
  }

  std::unique_ptr<detail::engine> engine_;
};

}  // namespace shardstep
