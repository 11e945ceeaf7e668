#pragma once

// The ways to store optimizer states, and how kernels load and store each.

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/storage/moment_block.hpp>
#include <shardstep/storage/rounding.hpp>

namespace shardstep::detail {

/// A way to keep optimizer states: `float`; `bf16`, rounded at random; or `moment_block`, which
/// becomes `bf16` unless the rule has two states. fp16 lacks the range for a gradient's square.
template <class Storage>
concept state_storage = std::same_as<Storage, float> || std::same_as<Storage, bf16> ||
                        std::same_as<Storage, moment_block>;

/// One array of a step's states: a writable std::span of a `state_storage`.
template <class Argument>
concept state_argument = is_span<Argument> && !std::is_const_v<typename Argument::element_type> &&
                         state_storage<stored_t<typename Argument::value_type>>;

/// The storage that a rule with `Count` states gets when `Storage` is asked for.
template <state_storage Storage, std::size_t Count>
using storage_for_states = std::conditional_t<
    Count == 0, float,
    std::conditional_t<std::same_as<Storage, moment_block> && Count != 2, bf16, Storage>>;

/// The number of arrays that hold `Count` states.
template <state_storage Storage, std::size_t Count>
inline constexpr std::size_t state_arrays = std::same_as<Storage, moment_block> ? 1 : Count;

/// How a kernel loads the states of one tensor to fp32 lanes and stores them back.
template <state_storage Storage, std::size_t Count>
struct state_access {
  Storage* arrays[Count > 0 ? Count : 1];

  template <class Lane, std::size_t State>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    return flushed(Lane::load(arrays[State] + i));
  }

  template <std::size_t State, class Lane, class Key>
  SHARDSTEP_INLINE void store(std::size_t i, Lane state, const Key& key) const {
    store_rounded<first_state_buffer + State>(arrays[State], i, state, key);
  }

  /// Calls `visit(pointer)` for each array, at element `i`.
  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit) const {
    for (std::size_t k = 0; k != Count; ++k) {
      visit(arrays[k] + i);
    }
  }
};

/// A moment block is stored all at once, since its scales depend on all its updated elements.
template <>
struct state_access<moment_block, 2> {
  moment_block* arrays[1];

  template <class Lane>
  SHARDSTEP_INLINE void load(std::size_t i, Lane& m, Lane& v) const {
    const moment_block& block = arrays[0][i / moment_block::size];
    v = moment_codec<Lane>::variance(block, i % moment_block::size);
    m = moment_codec<Lane>::momentum(block, i % moment_block::size, v);
  }

  /// See `store_moments`.
  template <std::size_t Most, class Lane, class Key>
  SHARDSTEP_INLINE void store(std::size_t first, std::size_t size, Lane* m, Lane* v,
                              const Key& key) const {
    store_moments<Most>(arrays[0] + first / moment_block::size, first, size, m, v, key);
  }

  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit) const {
    visit(reinterpret_cast<const std::byte*>(arrays[0]) +
          i * sizeof(moment_block) / moment_block::size);
  }
};

}  // namespace shardstep::detail
