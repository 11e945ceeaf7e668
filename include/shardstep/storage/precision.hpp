#pragma once

// The precisions as types: a storage each for weights, gradients and states.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <shardstep/core/element.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/storage/split_weights.hpp>
#include <shardstep/storage/states.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep {
namespace precision {

/// Names a storage for each of weights, gradients and states. Any three go together.
template <detail::weight_storage Weights, element_type Gradient,
          detail::state_storage State = float>
struct policy {
  using weights = Weights;
  using gradient = Gradient;
  using state = State;

  /// The type of the weights that the model computes with.
  using working = typename detail::weight_access<Weights>::working_type;

  /// The same weights and states, updated from another type of gradient.
  template <element_type Other>
  using with_gradient = policy<Weights, Other, State>;
};

// With Adam, the first four take 16, 16, 16 and 14 bytes for a parameter, and are equally precise.
using fp32 = policy<float, float>;
using mixed_bf16 = policy<master_weights<bf16>, bf16>;
using mixed_fp16 = policy<master_weights<fp16>, fp16>;
using split = policy<split_weights<std::int16_t>, bf16>;

// These take 8 and 7.25 bytes, and round at random.
using pure_bf16 = policy<bf16, bf16, bf16>;
using compact = policy<split_weights<std::int8_t>, bf16, moment_block>;

}  // namespace precision

/// A `precision::policy`.
template <class P>
concept precision_policy =
    std::is_same_v<P,
                   precision::policy<typename P::weights, typename P::gradient, typename P::state>>;

namespace detail {

/// Whether the weights and the states have arrays of plain floats.
template <class Precision>
concept keeps_floats =
    std::is_same_v<typename Precision::state, float> &&
    (std::is_same_v<typename Precision::weights, float> ||
     std::is_same_v<typename weight_access<typename Precision::weights>::extra_type, float>);

/// `Precision`, with the state storage that a rule with `Count` states really gets.
template <precision_policy Precision, std::size_t Count>
using precision_for_states =
    precision::policy<typename Precision::weights, typename Precision::gradient,
                      storage_for_states<typename Precision::state, Count>>;

}  // namespace detail
}  // namespace shardstep
