#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/zero/state_store.hpp>

namespace shardstep {

/// One rank's optimizer states, which start at zero; sharded from stage 1. The constructor and
/// `read` are collective. Its other members are those of `detail::state_store`.
template <precision_policy Precision, compute_device Device = cpu<>>
class state_shard : public detail::state_store<Device> {
  using store = detail::state_store<Device>;

 public:
  /// The type of a state that has an array of its own.
  using element = detail::storage_for_states<typename Precision::state, 1>;

  /// `state_count` is the rule's: 2 for Adam, 1 for Lion and Adagrad.
  state_shard(const partition& split, communicator_ref ranks, std::size_t state_count,
              const zero_options& options = {}, const Device& device = {})
      : state_shard(split, ranks, parameter_bytes::of<Precision>(state_count), options, device) {}

  /// The `state`-th state, from 0, of an owned piece.
  [[nodiscard]] std::span<element> owned(std::size_t state, piece mine) {
    if (this->in_blocks()) {
      detail::fail("these two states are stored together; use owned_moments");
    }
    return detail::bytes_as<element>(this->array_of(state).bytes_at(mine));
  }

  /// Both states of an owned piece, which starts at a multiple of `moment_block::size`.
  [[nodiscard]] std::span<moment_block> owned_moments(piece mine)
    requires std::same_as<typename Precision::state, moment_block>
  {
    if (!this->in_blocks() || mine.range.begin % moment_block::size != 0) {
      detail::fail("owned_moments needs two states, and a piece that starts at a multiple of ",
                   moment_block::size, "; use owned for a rule with any other number of states");
    }
    return detail::bytes_as<moment_block>(this->array_of(0).bytes_at(mine));
  }

 private:
  state_shard(const partition& split, communicator_ref ranks, parameter_bytes bytes,
              const zero_options& options, const Device& device)
      : store(detail::team(split, ranks, store::describe_settings(bytes, options)), bytes, options,
              device) {}
};

}  // namespace shardstep
